#pragma once

#include <cuda_runtime.h>

#include <cstdlib>
#include <vector>

template <class T>
T* to_device(const std::vector<T>& values) {
  T* data = nullptr;
  cudaMalloc(&data, values.size() * sizeof(T));
  cudaMemcpy(data, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice);
  return data;
}

/// Ends the process after a fault on the device.
template <class T>
std::vector<T> to_host(const T* data, std::size_t count) {
  std::vector<T> values(count);
  if (cudaMemcpy(values.data(), data, count * sizeof(T), cudaMemcpyDeviceToHost) != cudaSuccess)
    std::exit(1);
  return values;
}
