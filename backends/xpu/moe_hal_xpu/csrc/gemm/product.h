// The two grouped products, as the host describes them to the kernels that may compute them.
#pragma once

#include "gemm/epilogue.h"
#include "moe_hal/gpu/weights.h"

namespace moe::xpu {

// Which row of the input each row of a product is: itself, or the token of a sorted route, which saves a gather.
struct RowSources {
  const int32_t* routes = nullptr;
  Divisor top_k{1};

  MOE_INLINE int32_t operator[](int32_t row) const { return routes ? routes[row] / top_k : row; }
};

// Each expert's run of rows times its weight.
struct Product {
  Tensor rows;
  RowSources sources;
  Groups groups;
  Weight weight;
  bool along_depth;  // The weight's last axis is the one that is summed over.
  Epilogue epilogue;
  bool fills_tail;

  RowSchedule schedule(int height, int width) const {
    return {RowTiles(groups, height), epilogue.strips(width), rows.size[1], fills_tail};
  }
};

inline Product product_of(const GroupedGemmArgs& args) {
  const Groups groups(args.offsets, args.rows.size[0]);
  const Epilogue epilogue(args.out.size[1], args.bias, args.out);
  return {args.rows, {}, groups, args.weight, !args.untransposed, epilogue, /*fills_tail=*/true};
}

// Launches the kernel that suits the product.
void multiply(Product product, Device& device);

// stream.cpp, for few rows to an expert.
bool can_stream(const Product& product);
void multiply_streaming(const Product& product, Device& device);

// tiled.cpp, for any shape on any device.
void multiply_tiled(const Product& product, Device& device);
void weight_grad_tiled(const GroupedWeightGradArgs& args, Device& device);

// xmx.cpp, for bf16 and fp16.
bool can_use_xmx(DType dtype, const Device& device);
void multiply_xmx(const Product& product, Device& device);
void weight_grad_xmx(const GroupedWeightGradArgs& args, Device& device);

// Decodes `kCount` floats from their words. Where `dtype` is known at compile time, the choice folds away.
template <int kCount>
MOE_INLINE void decode_floats(DType dtype, const uint32_t* words, float* values) {
  if (dtype == DType::kFloat32) {
    MOE_UNROLL
    for (int i = 0; i < kCount; i++) values[i] = Float32::decode(words[i]);
  } else if (dtype == DType::kBfloat16) {
    MOE_UNROLL
    for (int i = 0; i < kCount; i++) values[i] = Bfloat16::decode(words[i / 2] >> i % 2 * 16);
  } else {
    MOE_UNROLL
    for (int i = 0; i < kCount; i++) values[i] = Float16::decode(words[i / 2] >> i % 2 * 16);
  }
}

// Has WeightReader's interface, for floats whose type is known only at run time. One kernel then serves all three,
// at the price of a branch that all lanes take together.
class FloatReader {
 public:
  using Row = int64_t;
  template <int kCount>
  using Run = Packed<Float32, kCount>;  // 16-bit numbers fill the first half.

  explicit FloatReader(const Weight& weight) : data_(weight.data) {}

  MOE_INLINE Row row(int64_t expert, int32_t row) const { return offset_of(data_, expert, row); }

  template <int kCount>
  MOE_INLINE Run<kCount> fetch(Row row, int32_t column) const {
    const int64_t stride = data_.stride[2], at = row + column * stride, count = data_.size[2] - column;
    if (data_.dtype == DType::kFloat32) return Run<kCount>::load(data_.as<uint32_t>() + at, stride, count);
    const auto narrow = Packed<Bfloat16, kCount>::load(data_.as<uint16_t>() + at, stride, count);
    Run<kCount> run = {};
    MOE_UNROLL
    for (int i = 0; i < kCount / 2; i++) run.words[i] = narrow.words[i];
    return run;
  }

  template <int kCount>
  MOE_INLINE void decode(const Run<kCount>& run, Row, int32_t, float* values) const {
    decode_floats<kCount>(data_.dtype, run.words, values);
  }

 private:
  Tensor data_;
};

// A matrix as a dense weight that all experts share.
inline Weight as_weight(const Tensor& matrix) {
  Weight weight = {};
  weight.data = {
      matrix.data, matrix.dtype, {1, matrix.size[0], matrix.size[1]}, {0, matrix.stride[0], matrix.stride[1]}};
  return weight;
}

// Calls `use` with the reader of a quantised weight, or with a `Dense` one.
template <class Dense, class Use>
void with_reader(const Weight& weight, Use use) {
  with_weight_type(weight, [&](auto number) {
    using Reader = WeightReader<decltype(number)>;
    use(std::conditional_t<Reader::kScaled, Reader, Dense>(weight));
  });
}

}  // namespace moe::xpu
