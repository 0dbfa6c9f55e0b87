#include "ops/attention/cache_format.h"

#include <variant>

#include "core/element.h"
#include "core/views.h"
#include "cuda/queue.h"

namespace gatherops::attend {
namespace {

/// float32 always serves, and float64 data may have float64 scales too.
void check_scale_dtype(const Checker& check, const Argument& scales, const TensorView& data) {
  if (scales.view.dtype() != sum_dtype(data.dtype())) check.dtype(scales, DType::kFloat32);
}

}  // namespace

void check_cache_dtype(const Checker& check, const Argument& cache, const Argument& data) {
  const DType stored = cache.view.dtype();
  const DType given = data.view.dtype();
  if (stored == given || is_quantized(stored) || (is_half(stored) && given == DType::kFloat32))
    return;
  check.fail_dtype(cache.name, " must have the dtype of ", data.name, ", ", given, ", or be ",
                   given == DType::kFloat32 ? "float16, bfloat16, " : "",
                   "float8_e4m3fn or int8, got ", stored);
}

void check_token_scales(const Checker& check, const Argument& scales, const TensorView& data,
                        const TensorView& cache) {
  check_scale_dtype(check, scales, data);
  check.shape(scales, without_last(cache.shape()), "[blocks, page, Hkv]");
  if (!is_quantized(cache.dtype()))
    check.fail_dtype(scales.name, " of [blocks, page, Hkv] needs an 8-bit cache, got ",
                     cache.dtype());
}

Scale check_scale(Checker& check, const Context& context, std::string_view name,
                  const CacheScale& scale, const TensorView& data, const TensorView& cache) {
  if (std::holds_alternative<std::monostate>(scale)) {
    if (cache.dtype() == DType::kInt8)
      check.fail(name, " must be given for an int8 cache, such as the largest magnitude over 127");
    return {};
  }
  const auto check_value = [&](double value) {
    if (is_valid_scale(value)) return;
    check.fail(name, " must be positive and finite, within float32's normal range, got ", value);
  };
  if (const auto* number = std::get_if<double>(&scale)) {
    check_value(*number);
    return {.all = *number};
  }
  const Argument tensor{name, std::get<TensorView>(scale)};
  check.input(tensor);
  if (tensor.view.rank() == 3) {
    check_token_scales(check, tensor, data, cache);
    return {.per_token = tensor.view};
  }
  check_scale_dtype(check, tensor, data);
  const TensorView each = check.broadcast(tensor, {cache.shape()[2]}, "[Hkv]");
  if (check.reads_indices(context)) {
    for (const double value : load_numbers(cuda::on_host(context, tensor.view))) check_value(value);
  }
  return {.each = each};
}

double Scale::of(Index kv_head) const {
  return each ? load_element(each->dtype(), element_at(*each, kv_head)) : all;
}

}  // namespace gatherops::attend
