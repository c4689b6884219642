// How the tiled kernels read their operands: each as a weight, through a reader.
#pragma once

#include "device.h"
#include "moe_hal/gpu/float_run.h"
#include "moe_hal/gpu/weights.h"

namespace moe::xpu {

// Has WeightReader's interface, for floats whose type is known only at run time.
class FloatReader {
 public:
  using Row = int64_t;
  template <int kCount>
  using Run = FloatRun<kCount>;

  explicit FloatReader(const Weight& weight) : data_(weight.data) {}

  MOE_INLINE Row row(int64_t expert, int32_t row) const { return offset_of(data_, expert, row); }

  template <int kCount>
  MOE_INLINE Run<kCount> fetch(Row row, int32_t column) const {
    const int64_t stride = data_.stride[2];
    return Run<kCount>::load(data_.data, data_.dtype, row + column * stride, stride, data_.size[2] - column);
  }

  template <int kCount>
  MOE_INLINE void decode(const Run<kCount>& run, Row, int32_t, float* values) const {
    run.decode(data_.dtype, values);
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
