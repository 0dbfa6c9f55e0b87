#include "call.h"

#include <array>
#include <new>
#include <string>

namespace gatherops::c_api {
namespace {

// No struct will ever be this large, so a larger size was never set.
constexpr std::size_t kLargestStruct = 4096;
constexpr std::int64_t kMostThreads = 1 << 16;

static_assert(static_cast<int>(DType::kInt8) == GATHEROPS_INT8 &&
              std::size(gatherops_tensor{}.shape) == Dims::kMaxRank);

// Of a fixed size, so that it can record that memory has run out.
thread_local std::array<char, 4096> last_message{};

gatherops_status recorded(gatherops_status status, std::string_view message) {
  last_message[message.copy(last_message.data(), last_message.size() - 1)] = '\0';
  return status;
}

}  // namespace

Call::Call(std::string_view function, const gatherops_context* context) : function_(function) {
  if (context == nullptr) return;
  given_ = read("context", context);
  if (given_.pool != nullptr) context_.executor = &given_.pool->pool;
  if (given_.run_jobs != nullptr) {
    forbid("context.pool", given_.pool);
    if (given_.num_threads < 1 || given_.num_threads > kMostThreads)
      fail("context.num_threads",
           "must be from 1 to 65536, got " + std::to_string(given_.num_threads));
    context_.executor = this;
  } else if (given_.num_threads != 0) {
    fail("context.num_threads", "must come with run_jobs; for fewer threads, create a pool");
  }
  context_.stream = given_.stream;
  context_.deterministic = given_.deterministic != 0;
  context_.check_indices = given_.check_indices != 0;
  if (given_.kernels != nullptr) context_.kernels = given_.kernels;
}

void Call::fail(std::string_view name, std::string_view rule) const {
  throw Error(Error::Kind::kValue,
              std::string(function_).append(": ").append(name).append(" ").append(rule));
}

std::size_t Call::checked_size(std::string_view name, const void* given, std::size_t known) const {
  const std::size_t size = required(name, static_cast<const std::size_t*>(given));
  if (size <= sizeof(size) || size > kLargestStruct || size % sizeof(size) != 0)
    fail(name, "must have its struct_size set, got " + std::to_string(size));
  const std::span bytes(static_cast<const unsigned char*>(given), size);
  if (size > known && std::ranges::max(bytes.subspan(known)) != 0)
    fail(name, "must not set fields from a later release than this library's");
  return std::min(size, known);
}

MutableTensorView Call::tensor(std::string_view name, const gatherops_tensor* given) const {
  const gatherops_tensor& raw = required(name, given);
  if (raw.rank < 0 || raw.rank > Dims::kMaxRank)
    fail(name, "must have a rank from 0 to 8, got " + std::to_string(raw.rank));
  if (raw.dtype < 0 || raw.dtype > GATHEROPS_INT8) {
    throw Error(Error::Kind::kDType, std::string(function_) + ": " + std::string(name) +
                                         " must have a known dtype, got " +
                                         std::to_string(raw.dtype));
  }
  if (raw.device_type != GATHEROPS_CPU && raw.device_type != GATHEROPS_CUDA)
    fail(name, "must have a known device_type, got " + std::to_string(raw.device_type));
  const Dims shape = dims(name, {raw.shape, raw.rank});
  return {
      raw.data, static_cast<DType>(raw.dtype), shape,
      dims(name, {raw.strides, raw.strides != nullptr ? raw.rank : 0}, contiguous_strides(shape)),
      raw.device_type == GATHEROPS_CUDA ? Device{DeviceType::kCuda, raw.device_index} : Device{}};
}

std::optional<MutableTensorView> Call::optional(std::string_view name,
                                                const gatherops_tensor* given) const {
  return given != nullptr ? std::optional(tensor(name, given)) : std::nullopt;
}

std::optional<std::vector<std::int64_t>> Call::list(std::string_view name,
                                                    gatherops_ints given) const {
  if (given.count == 0) return std::nullopt;
  if (given.count < 0)
    fail(name, "must not have a negative count, got " + std::to_string(given.count));
  return std::vector(&required(name, given.values), given.values + given.count);
}

Dims Call::dims(std::string_view name, gatherops_ints given, const Dims& fallback) const {
  if (given.count == 0) return fallback;
  if (given.count < 0 || given.count > Dims::kMaxRank)
    fail(name, "must have a count from 0 to 8, got " + std::to_string(given.count));
  return Dims(std::span(&required(name, given.values), static_cast<std::size_t>(given.count)));
}

gatherops_tensor described(const TensorView& view) {
  gatherops_tensor raw{};
  raw.data = const_cast<void*>(view.data());
  raw.dtype = static_cast<std::int32_t>(view.dtype());
  raw.rank = view.rank();
  std::ranges::copy(view.shape(), raw.shape);
  raw.device_type = view.device().type == DeviceType::kCuda ? GATHEROPS_CUDA : GATHEROPS_CPU;
  raw.device_index = view.device().index;
  return raw;
}

void hand_over(const Call& call, std::vector<Tensor> tensors, gatherops_results* results) {
  auto owner = std::make_unique<std::vector<Tensor>>(std::move(tensors));
  gatherops_results filled{};
  std::ranges::transform(*owner, filled.tensors, described);
  call.write("results", filled, results);
  results->owner = owner.release();
}

gatherops_status record_failure() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    const bool of_dtype = error.kind() == Error::Kind::kDType;
    return recorded(of_dtype ? GATHEROPS_BAD_DTYPE : GATHEROPS_BAD_VALUE, error.what());
  } catch (const std::bad_alloc&) {
    return recorded(GATHEROPS_OUT_OF_MEMORY, "gatherops: out of memory");
  } catch (const std::exception& error) {
    return recorded(GATHEROPS_FAILED, error.what());
  } catch (...) {
    return recorded(GATHEROPS_FAILED, "gatherops: a callback threw an exception");
  }
}

}  // namespace gatherops::c_api

int32_t gatherops_c_api_version() { return GATHEROPS_C_API_VERSION; }
const char* gatherops_last_error() { return gatherops::c_api::last_message.data(); }

gatherops_status gatherops_synchronize(const gatherops_context* context, int32_t device_index) {
  return gatherops::c_api::guarded(__func__, context, [&](const gatherops::c_api::Call& call) {
    gatherops::synchronize(call.context(), device_index);
  });
}

gatherops_status gatherops_thread_pool_create(int32_t num_threads, gatherops_thread_pool** pool) {
  return gatherops::c_api::guarded(__func__, nullptr, [&](const gatherops::c_api::Call& call) {
    gatherops_thread_pool*& result = call.required("pool", pool);
    result = new gatherops_thread_pool{gatherops::ThreadPool(num_threads)};
  });
}

void gatherops_thread_pool_release(gatherops_thread_pool* pool) { delete pool; }

void gatherops_results_release(gatherops_results* results) {
  if (results != nullptr)
    delete static_cast<std::vector<gatherops::Tensor>*>(std::exchange(results->owner, nullptr));
}
