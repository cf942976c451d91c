// Each SIMD primitive gives its scalar formula. The Makefile compiles this file once for each instruction
// set.
#include "kernels/targets/target.h"
#include "support.h"

TARGET_BEGIN
#include "kernels/simd/simd.h"

namespace qops::test {
namespace {

template <class V>
V make_random_vector() {
  V value;
  for (int i = 0; i < kBytes; ++i)
    reinterpret_cast<uint8_t*>(&value)[i] = one_in(4) ? random_choice({0, 127, 128, 255}) : generator();
  return value;
}

// Multiples of a quarter, so that ties are common and products are exact.
template <class V>
V make_quarters() {
  V value;
  for (size_t i = 0; i < kBytes / sizeof(value[0]); ++i) value[i] = random_between(-999, 999) / 4.0;
  return value;
}

template <class T>
int64_t saturate_scalar(int64_t value) {
  return std::clamp<int64_t>(value, std::numeric_limits<T>::min(), std::numeric_limits<T>::max());
}

// Expects element `i` of the vector to equal the formula.
#define EXPECT_LANES(vector, formula)                                     \
  do {                                                                    \
    const auto actual = vector;                                           \
    for (int i = 0; i < int(kBytes / sizeof(actual[0])); ++i)             \
      expect(actual[i] == ElementOf<decltype(actual)>(formula), #vector); \
  } while (false)

void check_memory() {
  const Buffer source(kBytes);
  const int count = random_between(0, kBytes);
  const uint8_t* const tail = source.data + kBytes - count;
  EXPECT_LANES(load_partial<kBytes>(tail, count), i < count ? tail[i] : 0);
  EXPECT_LANES((widen<uint16_t, uint8_t>(load_low<kBytes / 2>(source.data + kBytes / 2))),
               source.data[kBytes / 2 + i]);
  const U8 bytes = make_random_vector<U8>();
  const Buffer destination(count);
  store_partial(destination.data, bytes, count);
  expect(std::memcmp(destination.data, &bytes, count) == 0, "store_partial");
  const U32 indices = make_random_vector<U32>() % (kLanes / 2);
  EXPECT_LANES(load_permuted(source.data + kBytes / 2, indices),
               source.as<uint32_t>()[kLanes / 2 + indices[i]]);
  EXPECT_LANES(repeat_piece(source.data), source.data[i % 16]);
}

void check_widths() {
  const U8 a = make_random_vector<U8>();
  const U8 b = make_random_vector<U8>();
  EXPECT_LANES((widen<int16_t, int8_t>(a)), int8_t(a[i]));
  EXPECT_LANES((widen<int32_t, int8_t>(a)), int8_t(a[i]));
  EXPECT_LANES((widen<int32_t, int16_t>(a)), I16(a)[i]);
  EXPECT_LANES((widen<uint32_t, uint8_t>(a)), a[i]);
  EXPECT_LANES((widen<uint32_t, uint16_t>(a)), U16(a)[i]);
  EXPECT_LANES((widen<uint64_t, uint8_t>(a)), a[i]);
  const I32 words[] = {I32(a) >> 15, I32(b) >> 15};
  EXPECT_LANES(restore_order(narrow_to_int16(words[0], words[1])),
               saturate_scalar<int16_t>(words[i / kLanes][i % kLanes]));
  const I16 halves[] = {I16(a) >> 6, I16(b) >> 6};
  constexpr int kHalf = kBytes / 2;
  EXPECT_LANES(I8(restore_order(I16(narrow_to_int8(halves[0], halves[1])))),
               saturate_scalar<int8_t>(halves[i / kHalf][i % kHalf]));
  EXPECT_LANES(U8(restore_order(I16(narrow_to_uint8(halves[0], halves[1])))),
               saturate_scalar<uint8_t>(halves[i / kHalf][i % kHalf]));
  I32 quarters[4];
  for (int quarter = 0; quarter < 4; ++quarter)
    quarters[quarter] = round_to_int(widen_biased_quarter(a, quarter) - 0x1p23f);
  EXPECT_LANES(
      narrow_to_uint8(narrow_to_int16(quarters[0], quarters[1]), narrow_to_int16(quarters[2], quarters[3])),
      a[i]);
  for (int quarter = 0; quarter < 4; ++quarter)
    quarters[quarter] = I32(
        widen<uint32_t, uint8_t>(load_low<kLanes>(reinterpret_cast<const uint8_t*>(&a) + quarter * kLanes)));
  EXPECT_LANES(restore_order(narrow_to_uint8(narrow_to_int16(quarters[0], quarters[1]),
                                             narrow_to_int16(quarters[2], quarters[3]))),
               a[i]);
}

void check_permutations() {
  const U8 a = make_random_vector<U8>();
  const U8 indices = make_random_vector<U8>();
  EXPECT_LANES(shuffle_bytes(a, indices & 0x8f), indices[i] < 128 ? a[i / 16 * 16 + indices[i] % 16] : 0);
  EXPECT_LANES(deinterleave_words(U16(a)), U16(a)[i % kLanes * 2 + i / kLanes]);
  U32 rows[kLanes];
  U32 columns[kLanes];
  for (int row = 0; row < kLanes; ++row) columns[row] = rows[row] = make_random_vector<U32>();
  transpose(columns);
  for (int column = 0; column < kLanes; ++column) EXPECT_LANES(columns[column], rows[i][column]);
  U32 sums{};
  for (const U32 column : columns) sums += column;
  EXPECT_LANES(reduce_each(rows, [](U32 x, U32 y) { return x + y; }), sums[i]);
  U8 mask{};
  expect(!is_any_true(mask), "any_true of no byte");
  const int byte = random_between(0, kBytes - 1);
  mask[byte] = 255;
  expect(is_any_true(mask), "any_true of one byte");
  expect(reduce_or(U32(mask) | 1) == (255u << byte % 4 * 8 | 1), "reduce_or");
}

void check_floats() {
  const F32 a = make_quarters<F32>();
  const F32 b = make_quarters<F32>();
  const F64 wide = make_quarters<F64>();
  EXPECT_LANES(min(a, b), a[i] < b[i] ? a[i] : b[i]);
  EXPECT_LANES(max(a, b), a[i] > b[i] ? a[i] : b[i]);
  EXPECT_LANES(multiply_add(a, b, a), a[i] * b[i] + a[i]);
  const F64 factor = wide * 0.1;
  EXPECT_LANES(fused_multiply_add(factor, wide, -(factor * wide)),
               std::fma(factor[i], wide[i], -(factor[i] * wide[i])));
  EXPECT_LANES(round_even(a), __builtin_nearbyintf(a[i]));
  EXPECT_LANES(round_even(wide), __builtin_nearbyint(wide[i]));
  EXPECT_LANES(round_to_int(a), __builtin_nearbyintf(a[i]));
  EXPECT_LANES(min(max(round_to_int_saturating(a * INFINITY), splat<I32>(-1 << 30)), splat<I32>(1 << 30)),
               ((a[i] > 0) - (a[i] < 0)) * (1 << 30));
  const I32 integers = make_random_vector<I32>();
  EXPECT_LANES(to_doubles(integers).low, integers[i]);
  EXPECT_LANES(to_doubles(a).high, a[kLanes / 2 + i]);
  const Doubles doubles = to_doubles(integers);
  EXPECT_LANES(get_low_words({doubles.low + 0x1.8p52, doubles.high + 0x1.8p52}), integers[i]);
  const U8 halves = U8(to_halves(a, b));
  EXPECT_LANES(from_halves(halves, 0), a[i]);
  EXPECT_LANES(from_halves(halves, 1), b[i]);
  EXPECT_LANES(to_halves(splat<F32>(1), splat<F32>(-0x1p-24f)), i < kLanes ? 0x3c00 : 0x8001);
}

void check_integers() {
  const I16 a = make_random_vector<I16>();
  const I16 b = make_random_vector<I16>();
  const I32 sum = make_random_vector<I32>();
  EXPECT_LANES(add_saturating(a, b), saturate_scalar<int16_t>(a[i] + b[i]));
  EXPECT_LANES(subtract_saturating(U16(a), U16(b)), std::max(U16(a)[i] - U16(b)[i], 0));
  EXPECT_LANES(dot_words(sum, U32(a), U32(b)),
               int64_t(sum[i]) + a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1]);
  EXPECT_LANES(reduce_word_sums(dot_words(WordSums{}, U32(a), U32(b))), dot_words(I32{}, U32(a), U32(b))[i]);
}

#if defined(QOPS_AVX2) || defined(QOPS_AVX512) || defined(QOPS_NEON)
void check_bytes() {
  const U8 a = make_random_vector<U8>();
  const U8 b = make_random_vector<U8>();
  const I16 words = make_random_vector<I16>();
  const I16 positive = make_random_vector<I16>() & 0x7fff;
  EXPECT_LANES(multiply_high(words, positive), words[i] * positive[i] >> 16);
  EXPECT_LANES(multiply_high_rounded(words, positive), (words[i] * positive[i] + (1 << 14)) >> 15);
  EXPECT_LANES(apply_sign(I8(a & 127), I8(b | 1)), b[i] < 128 ? a[i] & 127 : -(a[i] & 127));
  const U8 indices = make_random_vector<U8>();
  const U8 tables[] = {a, b};
  EXPECT_LANES(lookup_by_sign_and_nibble(a, b, indices),
               tables[indices[i] / 128][i / 16 * 16 + indices[i] % 16]);
  const U8 factors = U8(splat<U16>(0x0203));
  EXPECT_LANES(narrow_to_uint8(multiply_add_bytes<uint8_t>(a, b, factors, 0) >> 3,
                               multiply_add_bytes<uint8_t>(a, b, factors, 1) >> 3),
               (3 * a[i] + 2 * b[i]) >> 3);
  EXPECT_LANES(narrow_to_int8(multiply_add_bytes<int8_t>(a, b, factors, 0) >> 3,
                              multiply_add_bytes<int8_t>(a, b, factors, 1) >> 3),
               (3 * int8_t(a[i]) + 2 * int8_t(b[i])) >> 3);
  const I8 small = I8(b) >> 1;
  int products[kBytes];
  for (int i = 0; i < kBytes; ++i) products[i] = (kUnsignedDot ? a[i] : int8_t(a[i])) * small[i];
  EXPECT_LANES(dot_byte_pairs(words, U32(a), U32(small)), words[i] + products[2 * i] + products[2 * i + 1]);
#if defined(QOPS_INT8_DOT)
  EXPECT_LANES(dot_bytes(splat<I32>(7), U32(a), U32(small)),
               std::accumulate(products + 4 * i, products + 4 * i + 4, 7));
#endif
#if defined(QOPS_VBMI) || defined(QOPS_NEON)
  const Buffer table(128);
  EXPECT_LANES(lookup_64(table.data, a), table.data[a[i] % 64]);
  EXPECT_LANES(lookup_128(table.data, a), table.data[a[i] % 128]);
  for (const int byte : {0, 1}) EXPECT_LANES(join_bytes(a, b, byte), a[2 * i + byte] | b[2 * i + byte] << 8);
#endif
#if defined(QOPS_BFLOAT16_DOT)
  const F32 low = __builtin_convertvector(I32(a) >> 24, F32);
  const F32 high = __builtin_convertvector(I32(b) >> 24, F32);
  const U32 pairs = U32(low) >> 16 | U32(high);
  EXPECT_LANES(dot_bfloat16(high, pairs, pairs), high[i] + low[i] * low[i] + high[i] * high[i]);
#endif
}
#else
void check_bytes() {}
#endif

}  // namespace
}  // namespace qops::test
#if defined(QOPS_AVX2) || defined(QOPS_AVX512) || defined(QOPS_NEON)
QOPS_TARGET_END
#endif

namespace qops::test {
namespace {

TEST_CASE("SIMD primitives of " ISA_NAME) {
  for_each_seed(100, [](const Isa& isa) {
    if (isa.name != std::string_view(ISA_NAME)) return;
    for (const auto check :
         {check_memory, check_widths, check_permutations, check_floats, check_integers, check_bytes})
      check();
  });
}

}  // namespace
}  // namespace qops::test
