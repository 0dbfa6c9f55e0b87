// A strided sparse convolution of three sites on a line, and a call that is refused.

#include <gatherops/c_api.h>
#include <stdio.h>

static int report_failure(void) {
  fprintf(stderr, "%s\n", gatherops_last_error());
  return 1;
}

int main(void) {
  int32_t sites[] = {0, 0, 0, 1, 0, 7};  // A batch index and a position for each.
  const int64_t grid = 8;
  const int64_t two = 2;
  const gatherops_tensor coords = {
      .data = sites, .dtype = GATHEROPS_INT32, .rank = 2, .shape = {3, 2}};
  const gatherops_kernel_map_args window = {.struct_size = sizeof window,
                                            .coords = &coords,
                                            .spatial_shape = {&grid, 1},
                                            .kernel_size = {&two, 1},
                                            .stride = {&two, 1}};
  gatherops_kernel_map* map = NULL;
  gatherops_kernel_map_info info = {.struct_size = sizeof info};
  if (gatherops_kernel_map_create(NULL, &window, &map) != GATHEROPS_OK) return report_failure();
  if (gatherops_kernel_map_describe(map, &info) != GATHEROPS_OK) return report_failure();

  float inputs[] = {1, 2, 34};
  float taps[] = {1, 10};
  float outputs[3] = {0};
  const gatherops_tensor features = {.data = inputs, .rank = 2, .shape = {3, 1}};
  const gatherops_tensor weight = {.data = taps, .rank = 3, .shape = {2, 1, 1}};
  gatherops_tensor output = {.data = outputs, .rank = 2, .shape = {info.num_out, 1}};
  const gatherops_sparse_conv_args conv = {.struct_size = sizeof conv,
                                           .features = &features,
                                           .weight = &weight,
                                           .map = map,
                                           .output = &output};
  if (gatherops_sparse_conv(NULL, &conv) != GATHEROPS_OK) return report_failure();
  printf("%d outputs: %g %g\n", (int)info.num_out, outputs[0], outputs[1]);

  output.shape[0] = 3;
  if (gatherops_sparse_conv(NULL, &conv) == GATHEROPS_BAD_VALUE)
    printf("refused: %s\n", gatherops_last_error());
  gatherops_kernel_map_release(map);
  return 0;
}
