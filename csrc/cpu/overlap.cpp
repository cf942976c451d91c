#include "cpu/overlap.h"

#include <span>

namespace qops {
namespace {

// The multiples of `step` from 0 to max_count * step.
struct Term {
  int64_t step;
  int64_t max_count;
  bool operator==(const Term&) const = default;
};
using Terms = c10::SmallVector<Term, 12>;

Terms get_byte_strides(const at::Tensor& tensor) {
  Terms terms;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1)
      terms.push_back({tensor.stride(dim) * tensor.element_size(), tensor.size(dim) - 1});
  }
  return terms;
}

int64_t get_max_offset(std::span<const Term> terms) {
  int64_t sum = 0;
  for (const Term& term : terms) sum += term.step * term.max_count;
  return sum;
}

// Slices leave one or two candidates per term. Strides that exhaust remaining_steps count as overlapping.
bool search_sum(std::span<const Term> terms, int64_t target, int64_t& remaining_steps) {
  if (target < 0 || target > get_max_offset(terms)) return false;
  if (target == 0) return true;
  const auto [step, max_count] = terms[0];
  const int64_t max_remainder = get_max_offset(terms.subspan(1));
  for (int64_t count = std::min(max_count, target / step);
       count >= 0 && target - count * step <= max_remainder; --count) {
    if (--remaining_steps < 0 || search_sum(terms.subspan(1), target - count * step, remaining_steps))
      return true;
  }
  return false;
}

// Whether one multiple from each term can add up to `target`.
bool has_sum(Terms terms, int64_t target) {
  std::ranges::sort(terms, std::greater{}, &Term::step);
  Terms merged;
  for (const Term& term : terms) {
    if (merged.empty() || merged.back().step != term.step) merged.push_back({term.step, 0});
    merged.back().max_count += term.max_count;
  }
  int64_t remaining_steps = 1 << 24;
  return search_sum(merged, target, remaining_steps);
}

}  // namespace

bool has_internal_overlap(const at::Tensor& tensor) {
  if (tensor.numel() == 0 || tensor.is_non_overlapping_and_dense()) return false;
  // Two indices collide if they first differ in some term, by 1 or more, and the later terms make up for it.
  for (Terms terms = get_byte_strides(tensor); !terms.empty(); terms.pop_back()) {
    Terms differences(terms.begin(), terms.end() - 1);
    const int64_t target = get_max_offset(differences) - terms.back().step;
    for (Term& term : differences) term.max_count *= 2;
    differences.push_back({terms.back().step, terms.back().max_count - 1});
    if (has_sum(differences, target)) return true;
  }
  return false;
}

bool has_partial_overlap(const at::Tensor& a, const at::Tensor& b) {
  if (a.numel() == 0 || b.numel() == 0) return false;
  Terms a_terms = get_byte_strides(a);
  Terms b_terms = get_byte_strides(b);
  const int64_t distance = intptr_t(b.const_data_ptr()) - intptr_t(a.const_data_ptr());
  if (distance == 0 && a.element_size() == b.element_size() && a_terms == b_terms) return false;
  // Counts up from the first byte of a and down from the last byte of b, until they meet.
  b_terms.push_back({1, b.element_size() - 1});
  const int64_t target = distance + get_max_offset(b_terms);
  a_terms.push_back({1, a.element_size() - 1});
  a_terms.append(b_terms.begin(), b_terms.end());
  return target >= 0 && target <= get_max_offset(a_terms) && has_sum(a_terms, target);
}

}  // namespace qops
