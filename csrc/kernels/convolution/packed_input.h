// Which input pixels the implicit GEMM packs for one output tile, and where.
#pragma once

#include "kernels/convolution/convolution.h"

namespace qops {

// Along each axis, the packed input has either all inputs in the receptive field or, if a large stride or
// dilation leaves most of them unread, each output's taps separately. Affine inputs include their padding, so
// that one compensation for the zero point serves all outputs. Block-scaled ones skip it.
class PackedInputAxis {
 public:
  PackedInputAxis(const Axis& axis, Range outputs, bool includes_padding)
      : axis_(axis),
        outputs_(outputs),
        inputs_{axis.get_input_index(outputs.begin, 0),
                axis.get_input_index(outputs.end - 1, axis.kernel - 1) + 1},
        includes_padding_(includes_padding) {
    if (!includes_padding) inputs_ = inputs_ & Range{0, axis.input};
    separates_outputs_ = outputs.size() * axis.kernel < inputs_.size();
  }

  // An upper bound on size().
  static int64_t get_max_size(const Axis& axis, int64_t output_count, bool includes_padding) {
    const int64_t field = (output_count - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
    return std::min({field, includes_padding ? field : axis.input, output_count * axis.kernel});
  }

  int64_t size() const {
    return separates_outputs_ ? outputs_.size() * axis_.kernel : std::max<int64_t>(inputs_.size(), 0);
  }
  bool is_whole_input() const { return !separates_outputs_ && inputs_ == Range{0, axis_.input}; }
  int64_t get_tap_step() const { return separates_outputs_ ? 1 : axis_.dilation; }
  int64_t get_position(int64_t output, int64_t tap) const {
    return separates_outputs_ ? (output - outputs_.begin) * axis_.kernel + tap
                              : axis_.get_input_index(output, tap) - inputs_.begin;
  }

  // In ascending order, calls copy(positions, first_input, input_step) or, if padding is included,
  // pad(positions).
  template <class Copy, class Pad>
  void for_each_run(Copy copy, Pad pad) const {
    const auto visit = [&](int64_t position, int64_t input, int64_t count, int64_t step) {
      const Range valid = find_in_bounds(input, step, count, axis_.input);
      if (includes_padding_ && valid.begin > 0) pad(Range{position, position + valid.begin});
      if (!valid.empty())
        copy(Range{position + valid.begin, position + valid.end}, input + valid.begin * step, step);
      if (includes_padding_ && valid.end < count) pad(Range{position + valid.end, position + count});
    };
    if (!separates_outputs_) return visit(0, inputs_.begin, size(), 1);
    if (axis_.kernel == 1)
      return visit(0, axis_.get_input_index(outputs_.begin, 0), outputs_.size(), axis_.stride);
    for (int64_t output = outputs_.begin; output < outputs_.end; ++output)
      visit(get_position(output, 0), axis_.get_input_index(output, 0), axis_.kernel, axis_.dilation);
  }

  // Calls visit(outputs, taps) for each run of outputs that read the same taps.
  template <class Visit>
  void for_each_region(Visit visit) const {
    if (includes_padding_ || axis_.is_pointwise()) return visit(outputs_, Range{0, axis_.kernel});
    for (Range run{outputs_.begin, outputs_.begin}; run.begin < outputs_.end; run.begin = run.end) {
      const Range taps = axis_.find_taps(run.end++);
      while (run.end < outputs_.end && axis_.find_taps(run.end) == taps) ++run.end;
      visit(run, taps);
    }
  }

 private:
  Axis axis_;
  Range outputs_;
  Range inputs_;
  bool includes_padding_;
  bool separates_outputs_;
};

}  // namespace qops
