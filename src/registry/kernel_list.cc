#include "frontend/kernel_list.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "core/text.h"
#include "gatherops/error.h"
#include "ops/attention/cpu/choose.h"
#include "ops/attention/cuda/choose.h"
#include "ops/deform_attn/cpu/choose.h"
#include "ops/deform_attn/cuda/choose.h"
#include "ops/rope/cpu/choose.h"
#include "ops/rope/cuda/choose.h"
#include "ops/sparse/conv/cpu/choose.h"
#include "ops/sparse/conv/cuda/choose.h"
#include "ops/sparse/map/cpu/choose.h"
#include "ops/sparse/map/cuda/choose.h"
#include "ops/sparse/pool/cpu/choose.h"
#include "ops/sparse/pool/cuda/choose.h"
#include "ops/sparse/voxelize/cpu/choose.h"
#include "ops/sparse/voxelize/cuda/choose.h"

namespace gatherops {
namespace {

std::string_view known_name(std::string_view name, std::string_view source) {
  // Never destroyed: other threads and static destructors may still call in at exit.
  static const auto& all = *new std::vector(list_kernels(CpuBackend::kReference, std::nullopt));
  const auto found = std::ranges::find(all, lower_case(name), &KernelInfo::name);
  if (found != all.end()) return found->name;
  std::string known;
  for (const KernelInfo& kernel : all) known += concat(known.empty() ? "" : ", ", kernel.name);
  throw Error(Error::Kind::kValue,
              concat(source, " must name known kernels (", known, "), got '", name, "'"));
}

}  // namespace

std::vector<KernelInfo> list_kernels(CpuBackend cpu,
                                     const std::optional<cuda::Capabilities>& card) {
  std::vector<KernelInfo> list;
  const auto add_for_gpu = [&](std::string_view op, std::string_view call, const auto& on_gpu) {
    for (const auto& kernel : on_gpu.kernels()) {
      list.push_back({kernel.name, op, call, DeviceType::kCuda, kernel.by_default != kOffByDefault,
                      card && kernel.runs_on(*card)});
    }
  };
  const auto add = [&](std::string_view op, std::string_view call, const auto& on_cpu,
                       const auto& on_gpu) {
    for (const auto& kernel : on_cpu.kernels()) {
      list.push_back({kernel.name, op, call, DeviceType::kCpu, kernel.by_default != kOffByDefault,
                      kernel.runs_on(simd::capabilities_of(cpu, 1))});
    }
    add_for_gpu(op, call, on_gpu);
  };
  add("deform_attn", "deform_attn", deform::kCpuForward, deform::kCudaForward);
  add("deform_attn", "deform_attn_backward", deform::kCpuBackward, deform::kCudaBackward);
  add("attention", "attention", attend::kCpuAttention, attend::kCudaAttention);
  add("attention", "attention_backward", attend::kCpuAttentionBackward,
      attend::kCudaAttentionBackward);
  add("attention", "merge_attention", attend::kCpuMerge, attend::kCudaMerge);
  add("attention", "merge_attention_backward", attend::kCpuMergeBackward,
      attend::kCudaMergeBackward);
  add("attention", "write_kv_cache", attend::kCpuCacheWrite, attend::kCudaCacheWrite);
  add("rope", "rope", rotary::kCpuRope, rotary::kCudaRope);
  add("rope", "rope_table", rotary::kCpuTable, rotary::kCudaTable);
  add("sparse", "kernel_map", sparse::kCpuMap, sparse::kCudaMap);
  add("sparse", "kernel_map_onto", sparse::kCpuMapOnto, sparse::kCudaMapOnto);
  add("sparse", "from_pairs", sparse::kCpuFromPairs, sparse::kCudaFromPairs);
  add_for_gpu("sparse", "tiles", sparse::kCudaTiles);
  add("sparse", "conv", sparse::kCpuConv, sparse::kCudaConv);
  add("sparse", "conv_weight_gradient", sparse::kCpuWeightGradient, sparse::kCudaWeightGradient);
  add("sparse", "depthwise", sparse::kCpuDepthwise, sparse::kCudaDepthwise);
  add("sparse", "depthwise_weight_gradient", sparse::kCpuDepthwiseGradient,
      sparse::kCudaDepthwiseGradient);
  add("sparse", "conv_bias_gradient", sparse::kCpuBiasGradient, sparse::kCudaBiasGradient);
  add("sparse", "pool", sparse::kCpuPool, sparse::kCudaPool);
  add("sparse", "pool_gradient", sparse::kCpuPoolGradient, sparse::kCudaPoolGradient);
  add("sparse", "voxelize", sparse::kCpuVoxelize, sparse::kCudaVoxelize);
  return list;
}

std::vector<std::string_view> kernels_named(std::string_view list, std::string_view source) {
  constexpr std::string_view kSeparators = ", \t\r\n";
  std::vector<std::string_view> names;
  for (auto begin = list.find_first_not_of(kSeparators); begin != std::string_view::npos;) {
    const auto end = list.find_first_of(kSeparators, begin);
    names.push_back(known_name(list.substr(begin, end - begin), source));
    begin = list.find_first_not_of(kSeparators, end);
  }
  return names;
}

const std::vector<std::string_view>& default_preferred_kernels() {
  static const auto& names = *[] {
    const char* const list = std::getenv("GATHEROPS_KERNELS");
    return new std::vector(kernels_named(list != nullptr ? list : "", "GATHEROPS_KERNELS"));
  }();
  return names;
}

}  // namespace gatherops
