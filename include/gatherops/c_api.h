#pragma once

// The C API, for C99 and for other languages. The C++ headers beside this one give each tensor's
// shape and each option's meaning, under the same names.
//
// Every struct but a tensor starts with its own size, so that later releases can add fields at its
// end. Zero a struct and set `struct_size`, and every field that you leave alone has its default:
//
//     gatherops_rope_table_args args = {.struct_size = sizeof args, .table = &table};
//
// A null pointer leaves an optional field out. No call keeps a pointer after it returns.

// NOLINTBEGIN(modernize-*,readability-identifier-naming)
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/// Counts the releases that have added to this header.
#define GATHEROPS_C_API_VERSION 2
int32_t gatherops_c_api_version(void);

typedef int32_t gatherops_status;
enum gatherops_status_code {
  GATHEROPS_OK = 0,
  GATHEROPS_BAD_DTYPE = 1,  ///< After this and the next, nothing has been written.
  GATHEROPS_BAD_VALUE = 2,
  GATHEROPS_OUT_OF_MEMORY = 3,
  GATHEROPS_FAILED = 4  ///< Anything else, such as an error from CUDA.
};

/// The message of the calling thread's last failure. It is valid until that thread's next one.
const char* gatherops_last_error(void);

enum gatherops_dtype {
  GATHEROPS_FLOAT32 = 0,
  GATHEROPS_FLOAT16 = 1,
  GATHEROPS_BFLOAT16 = 2,
  GATHEROPS_FLOAT64 = 3,
  GATHEROPS_INT32 = 4,
  GATHEROPS_INT64 = 5,
  GATHEROPS_BOOL = 6,
  GATHEROPS_FLOAT8_E4M3 = 7,
  GATHEROPS_INT8 = 8
};

enum gatherops_device_type { GATHEROPS_CPU = 0, GATHEROPS_CUDA = 1 };

/// A borrowed view. Inputs are never written to.
typedef struct gatherops_tensor {
  void* data;
  int32_t dtype;
  int32_t rank;
  int64_t shape[8];
  const int64_t* strides;  ///< In elements. Null for a contiguous tensor.
  int32_t device_type;
  int32_t device_index;
} gatherops_tensor;

typedef struct gatherops_ints {
  const int64_t* values;
  int64_t count;
} gatherops_ints;

// ---- Where calls run. A null context uses every core, and CUDA's default stream.

typedef struct gatherops_thread_pool gatherops_thread_pool;
gatherops_status gatherops_thread_pool_create(int32_t num_threads, gatherops_thread_pool** pool);
void gatherops_thread_pool_release(gatherops_thread_pool* pool);

typedef void (*gatherops_job)(void* state, int index);
/// Calls `job(state, index)` for each index below `count`, and returns when all are done.
typedef void (*gatherops_run_jobs)(void* user, int count, gatherops_job job, void* state);

typedef struct gatherops_context {
  size_t struct_size;
  gatherops_thread_pool* pool;
  gatherops_run_jobs run_jobs;  ///< Your own pool, in place of `pool`. It needs the next two.
  void* user;
  int64_t num_threads;
  void* stream;
  const char* kernels;
  int32_t deterministic;
  int32_t check_indices;
} gatherops_context;

/// Waits for the context's stream, and fails if a kernel on that GPU has met a bad index.
gatherops_status gatherops_synchronize(const gatherops_context* context, int32_t device_index);

// ---- Deformable attention. A backward call takes the forward call's arguments, less `output`.

typedef struct gatherops_deform_attn_args {
  size_t struct_size;
  const gatherops_tensor* value;
  const gatherops_tensor* spatial_shapes;
  const gatherops_tensor* sampling_locations;
  const gatherops_tensor* attention_weights;
  const gatherops_tensor* output;
  const gatherops_tensor* level_start_index;
  gatherops_ints points_per_level;
  int64_t discrete;
} gatherops_deform_attn_args;

typedef struct gatherops_deform_attn_gradients {
  size_t struct_size;
  const gatherops_tensor* output;  ///< The incoming gradient. The others are written, if given.
  const gatherops_tensor* value;
  const gatherops_tensor* sampling_locations;
  const gatherops_tensor* attention_weights;
} gatherops_deform_attn_gradients;

gatherops_status gatherops_deform_attn(const gatherops_context* context,
                                       const gatherops_deform_attn_args* args);
gatherops_status gatherops_deform_attn_backward(const gatherops_context* context,
                                                const gatherops_deform_attn_args* args,
                                                const gatherops_deform_attn_gradients* gradients);

typedef struct gatherops_fused_deform_attn_args {
  size_t struct_size;
  const gatherops_tensor* value;
  const gatherops_tensor* spatial_shapes;
  const gatherops_tensor* reference_points;
  const gatherops_tensor* offsets;
  const gatherops_tensor* logits;
  const gatherops_tensor* output;
  const gatherops_tensor* level_start_index;
  gatherops_ints points_per_level;
  const double* box_scale;
} gatherops_fused_deform_attn_args;

typedef struct gatherops_fused_deform_attn_gradients {
  size_t struct_size;
  const gatherops_tensor* output;  ///< The incoming gradient.
  const gatherops_tensor* value;
  const gatherops_tensor* reference_points;
  const gatherops_tensor* offsets;
  const gatherops_tensor* logits;
} gatherops_fused_deform_attn_gradients;

gatherops_status gatherops_fused_deform_attn(const gatherops_context* context,
                                             const gatherops_fused_deform_attn_args* args);
gatherops_status gatherops_fused_deform_attn_backward(
    const gatherops_context* context, const gatherops_fused_deform_attn_args* args,
    const gatherops_fused_deform_attn_gradients* gradients);

// ---- Attention.

/// One number, or a float32 tensor with one for each KV head. An int8 cache needs one of them,
/// and for any other, neither is a scale of 1. For an 8-bit cache, `each` may also be
/// [blocks, page, Hkv]: a write then chooses and stores each token's scale, for both K and V.
typedef struct gatherops_cache_scale {
  const double* all;
  const gatherops_tensor* each;
} gatherops_cache_scale;

/// For the dense, packed and paged calls. A field that a call does not take must be null.
typedef struct gatherops_attention_args {
  size_t struct_size;
  const gatherops_tensor* q;
  const gatherops_tensor* k;  ///< In the paged call, this and `v` are the caches.
  const gatherops_tensor* v;
  const gatherops_tensor* output;
  const gatherops_tensor* lse;
  const gatherops_tensor* cu_seqlens_q;  ///< Packed, and optionally paged.
  const gatherops_tensor* cu_seqlens_k;  ///< Packed.
  const gatherops_tensor* block_table;   ///< Paged, like the next three.
  const gatherops_tensor* kv_lens;
  gatherops_cache_scale k_scale;
  gatherops_cache_scale v_scale;
  const gatherops_tensor* mask;
  const gatherops_tensor* alibi_slopes;
  const gatherops_tensor* sinks;
  const int64_t* window_left;
  const int64_t* window_right;
  const int64_t* q_offset;
  const gatherops_tensor* q_offsets;  ///< One for each sequence, in place of `q_offset`.
  const double* scale;
  const double* softcap;
  double dropout_p;
  int64_t dropout_seed;  ///< Dropout needs one that is not 0, and a new one for each forward call.
  const gatherops_tensor* dropout_seed_tensor;  ///< In place of `dropout_seed`.
  int32_t causal;
  int32_t fast_precision;
  /// A paged call must set this or `causal`, unless each sequence's one query is its last token.
  int64_t non_causal;
} gatherops_attention_args;

typedef struct gatherops_attention_gradients {
  size_t struct_size;
  const gatherops_tensor* output;  ///< This and the optional `lse` are the incoming gradients.
  const gatherops_tensor* lse;
  const gatherops_tensor* q;
  const gatherops_tensor* k;
  const gatherops_tensor* v;
  const gatherops_tensor* sinks;
} gatherops_attention_gradients;

gatherops_status gatherops_attention(const gatherops_context* context,
                                     const gatherops_attention_args* args);
gatherops_status gatherops_varlen_attention(const gatherops_context* context,
                                            const gatherops_attention_args* args);
gatherops_status gatherops_paged_attention(const gatherops_context* context,
                                           const gatherops_attention_args* args);

/// If `args` has both `output` and `lse`, these two read them as the forward call's results.
gatherops_status gatherops_attention_backward(const gatherops_context* context,
                                              const gatherops_attention_args* args,
                                              const gatherops_attention_gradients* gradients);
gatherops_status gatherops_varlen_attention_backward(
    const gatherops_context* context, const gatherops_attention_args* args,
    const gatherops_attention_gradients* gradients);

typedef struct gatherops_write_kv_cache_args {
  size_t struct_size;
  const gatherops_tensor* k;
  const gatherops_tensor* v;
  const gatherops_tensor* k_cache;
  const gatherops_tensor* v_cache;
  const gatherops_tensor* slots;
  gatherops_cache_scale k_scale;
  gatherops_cache_scale v_scale;
} gatherops_write_kv_cache_args;

gatherops_status gatherops_write_kv_cache(const gatherops_context* context,
                                          const gatherops_write_kv_cache_args* args);

/// Also holds the gradients, of which `out` and the optional `lse` are the incoming ones.
typedef struct gatherops_merge_attention_args {
  size_t struct_size;
  const gatherops_tensor* out_a;
  const gatherops_tensor* lse_a;
  const gatherops_tensor* out_b;
  const gatherops_tensor* lse_b;
  const gatherops_tensor* out;
  const gatherops_tensor* lse;
} gatherops_merge_attention_args;

gatherops_status gatherops_merge_attention(const gatherops_context* context,
                                           const gatherops_merge_attention_args* args);
gatherops_status gatherops_merge_attention_backward(
    const gatherops_context* context, const gatherops_merge_attention_args* args,
    const gatherops_merge_attention_args* gradients);

// ---- Rotary embedding.

typedef struct gatherops_rope_table_args {
  size_t struct_size;
  const gatherops_tensor* table;
  const double* base;
  const gatherops_tensor* inv_freq;
  const double* scale;
} gatherops_rope_table_args;

gatherops_status gatherops_rope_table(const gatherops_context* context,
                                      const gatherops_rope_table_args* args);

typedef struct gatherops_rope_args {
  size_t struct_size;
  const gatherops_tensor* q;
  const gatherops_tensor* k;
  const gatherops_tensor* q_out;  ///< Null rotates q in place, and likewise for k.
  const gatherops_tensor* k_out;
  const gatherops_tensor* positions;  ///< This and `table` are for gatherops_rope.
  const gatherops_tensor* table;
  const gatherops_tensor* cos;  ///< This and `sin` are for gatherops_apply_rope.
  const gatherops_tensor* sin;
  int32_t interleaved;
  int32_t backward;
  int64_t per_channel;
} gatherops_rope_args;

gatherops_status gatherops_rope(const gatherops_context* context, const gatherops_rope_args* args);
gatherops_status gatherops_apply_rope(const gatherops_context* context,
                                      const gatherops_rope_args* args);

// ---- Sparse convolution. Release each map that a call gives you. Maps may be shared by threads.

typedef struct gatherops_kernel_map gatherops_kernel_map;

typedef struct gatherops_kernel_map_args {
  size_t struct_size;
  const gatherops_tensor* coords;
  gatherops_ints spatial_shape;
  gatherops_ints kernel_size;
  gatherops_ints stride;
  gatherops_ints padding;
  gatherops_ints dilation;
  gatherops_ints output_padding;
  const gatherops_tensor* out_coords;
  const gatherops_tensor* offsets;
  int32_t submanifold;
  int32_t transposed;
  int64_t keep_repeats;
} gatherops_kernel_map_args;

typedef struct gatherops_pairs_args {
  size_t struct_size;
  const gatherops_tensor* in_rows;
  const gatherops_tensor* out_rows;
  const gatherops_tensor* taps;
  int64_t num_in;
  int64_t num_out;
  gatherops_ints kernel_size;
} gatherops_pairs_args;

/// Set `struct_size`, and gatherops_kernel_map_describe fills in the rest. The pointers live as
/// long as the map.
typedef struct gatherops_kernel_map_info {
  size_t struct_size;
  int64_t num_in;
  int64_t num_out;
  int64_t num_pairs;
  gatherops_ints kernel_size;
  gatherops_ints out_shape;
  gatherops_tensor out_coords;  ///< Of rank 0 for a map from pairs.
} gatherops_kernel_map_info;

gatherops_status gatherops_kernel_map_create(const gatherops_context* context,
                                             const gatherops_kernel_map_args* args,
                                             gatherops_kernel_map** map);
gatherops_status gatherops_kernel_map_from_pairs(const gatherops_context* context,
                                                 const gatherops_pairs_args* args,
                                                 gatherops_kernel_map** map);
gatherops_status gatherops_kernel_map_inverse(const gatherops_kernel_map* map,
                                              gatherops_kernel_map** inverse);
gatherops_status gatherops_kernel_map_tiled(const gatherops_context* context,
                                            const gatherops_kernel_map* map,
                                            gatherops_kernel_map** tiled);
gatherops_status gatherops_kernel_map_describe(const gatherops_kernel_map* map,
                                               gatherops_kernel_map_info* info);
void gatherops_kernel_map_release(gatherops_kernel_map* map);
/// The same without waiting for a GPU. All uses of the map must come before, on the context's
/// stream.
gatherops_status gatherops_kernel_map_release_after(const gatherops_context* context,
                                                    gatherops_kernel_map* map);

typedef struct gatherops_sparse_conv_args {
  size_t struct_size;
  const gatherops_tensor* features;
  const gatherops_tensor* weight;
  const gatherops_kernel_map* map;
  const gatherops_tensor* output;
  const gatherops_tensor* bias;
  const gatherops_tensor* residual;
  int64_t groups;  ///< 0 counts as 1.
  int64_t relu;    ///< The backward call refuses it, as it takes the gradient of the sum.
} gatherops_sparse_conv_args;

typedef struct gatherops_sparse_conv_gradients {
  size_t struct_size;
  /// The incoming gradient, which is that of the sum: after a ReLU, zero it where the output is
  /// zero.
  const gatherops_tensor* output;
  const gatherops_tensor* features;
  const gatherops_tensor* weight;
  const gatherops_tensor* bias;
} gatherops_sparse_conv_gradients;

gatherops_status gatherops_sparse_conv(const gatherops_context* context,
                                       const gatherops_sparse_conv_args* args);
gatherops_status gatherops_sparse_conv_backward(const gatherops_context* context,
                                                const gatherops_sparse_conv_args* args,
                                                const gatherops_sparse_conv_gradients* gradients);

typedef struct gatherops_sparse_pool_args {
  size_t struct_size;
  const gatherops_tensor* features;
  const gatherops_kernel_map* map;
  const gatherops_tensor* output;
  int64_t maximum;  ///< Or else the mean.
} gatherops_sparse_pool_args;

typedef struct gatherops_sparse_pool_gradients {
  size_t struct_size;
  const gatherops_tensor* output;  ///< The incoming gradient.
  const gatherops_tensor* features;
} gatherops_sparse_pool_gradients;

gatherops_status gatherops_sparse_pool(const gatherops_context* context,
                                       const gatherops_sparse_pool_args* args);
gatherops_status gatherops_sparse_pool_backward(const gatherops_context* context,
                                                const gatherops_sparse_pool_args* args,
                                                const gatherops_sparse_pool_gradients* gradients);

typedef struct gatherops_voxelize_args {
  size_t struct_size;
  const gatherops_tensor* points;
  double voxel_size[3];
  double point_range[6];
  const int64_t* max_points;
  const int64_t* max_voxels;
} gatherops_voxelize_args;

/// Set `struct_size`, and gatherops_voxelize fills in the rest. The tensors live until you release
/// it.
typedef struct gatherops_voxels {
  size_t struct_size;
  void* owner;
  gatherops_tensor features;
  gatherops_tensor coords;
  gatherops_tensor counts;
  gatherops_tensor point_to_voxel;
} gatherops_voxels;

gatherops_status gatherops_voxelize(const gatherops_context* context,
                                    const gatherops_voxelize_args* args, gatherops_voxels* voxels);
void gatherops_voxels_release(gatherops_voxels* voxels);

/// Results whose sizes depend on the data, in the order of the C++ result's members. Set
/// `struct_size`, and the call fills in the rest. The tensors live until you release it.
typedef struct gatherops_results {
  size_t struct_size;
  void* owner;
  gatherops_tensor tensors[3];
} gatherops_results;

void gatherops_results_release(gatherops_results* results);

// ---- Lookups.

typedef struct gatherops_sparse_find_args {
  size_t struct_size;
  const gatherops_tensor* coords;
  const gatherops_tensor* queries;
  const gatherops_tensor* rows;
} gatherops_sparse_find_args;

gatherops_status gatherops_sparse_find(const gatherops_context* context,
                                       const gatherops_sparse_find_args* args);
gatherops_status gatherops_sparse_unique(const gatherops_context* context,
                                         const gatherops_tensor* coords,
                                         gatherops_results* results);

typedef struct gatherops_sparse_add_args {
  size_t struct_size;
  const gatherops_tensor* features;
  const gatherops_tensor* coords;
  const gatherops_tensor* other_features;
  const gatherops_tensor* other_coords;
} gatherops_sparse_add_args;

gatherops_status gatherops_sparse_add(const gatherops_context* context,
                                      const gatherops_sparse_add_args* args,
                                      gatherops_results* results);

typedef struct gatherops_sparse_gather_args {
  size_t struct_size;
  const gatherops_tensor* features;
  const gatherops_tensor* rows;
  const gatherops_tensor* output;
  const gatherops_tensor* weights;
} gatherops_sparse_gather_args;

gatherops_status gatherops_sparse_gather(const gatherops_context* context,
                                         const gatherops_sparse_gather_args* args);

enum gatherops_reduction {
  GATHEROPS_SUM = 0,
  GATHEROPS_MEAN = 1,
  GATHEROPS_MAX = 2,
  GATHEROPS_MIN = 3
};

/// For a global pool, `values` are the features, `rows` are the samples, and there are no weights.
typedef struct gatherops_sparse_scatter_args {
  size_t struct_size;
  const gatherops_tensor* values;
  const gatherops_tensor* rows;
  const gatherops_tensor* output;
  const gatherops_tensor* weights;
  int64_t reduce;
} gatherops_sparse_scatter_args;

typedef struct gatherops_sparse_scatter_gradients {
  size_t struct_size;
  const gatherops_tensor* output;  ///< The incoming gradient. The others are written, if given.
  const gatherops_tensor* values;
  const gatherops_tensor* weights;
} gatherops_sparse_scatter_gradients;

gatherops_status gatherops_sparse_scatter(const gatherops_context* context,
                                          const gatherops_sparse_scatter_args* args);
gatherops_status gatherops_sparse_global_pool(const gatherops_context* context,
                                              const gatherops_sparse_scatter_args* args);
gatherops_status gatherops_sparse_scatter_backward(
    const gatherops_context* context, const gatherops_sparse_scatter_args* args,
    const gatherops_sparse_scatter_gradients* gradients);

// ---- Boxes.

typedef struct gatherops_boxes_overlap_args {
  size_t struct_size;
  const gatherops_tensor* a;
  const gatherops_tensor* b;
  const gatherops_tensor* output;
} gatherops_boxes_overlap_args;

gatherops_status gatherops_boxes_intersection(const gatherops_context* context,
                                              const gatherops_boxes_overlap_args* args);
gatherops_status gatherops_boxes_iou(const gatherops_context* context,
                                     const gatherops_boxes_overlap_args* args);

typedef struct gatherops_boxes_nms_args {
  size_t struct_size;
  const gatherops_tensor* boxes;
  const gatherops_tensor* scores;
  double threshold;
  const gatherops_tensor* labels;
  const int64_t* max_boxes;
} gatherops_boxes_nms_args;

gatherops_status gatherops_boxes_nms(const gatherops_context* context,
                                     const gatherops_boxes_nms_args* args,
                                     gatherops_results* results);

typedef struct gatherops_boxes_contains_args {
  size_t struct_size;
  const gatherops_tensor* boxes;
  const gatherops_tensor* points;
  const gatherops_tensor* output;
  double margin;
} gatherops_boxes_contains_args;

gatherops_status gatherops_boxes_contains(const gatherops_context* context,
                                          const gatherops_boxes_contains_args* args);
gatherops_status gatherops_boxes_first_containing(const gatherops_context* context,
                                                  const gatherops_boxes_contains_args* args);

// ---- Points.

typedef struct gatherops_points_knn_args {
  size_t struct_size;
  const gatherops_tensor* points;
  const gatherops_tensor* queries;
  const gatherops_tensor* rows;
  const gatherops_tensor* distances;
  const gatherops_tensor* point_offsets;
  const gatherops_tensor* query_offsets;
} gatherops_points_knn_args;

gatherops_status gatherops_points_knn(const gatherops_context* context,
                                      const gatherops_points_knn_args* args);

typedef struct gatherops_points_ball_query_args {
  size_t struct_size;
  const gatherops_tensor* points;
  const gatherops_tensor* queries;
  const gatherops_tensor* rows;
  double radius;
  double min_radius;
  const gatherops_tensor* point_offsets;
  const gatherops_tensor* query_offsets;
} gatherops_points_ball_query_args;

gatherops_status gatherops_points_ball_query(const gatherops_context* context,
                                             const gatherops_points_ball_query_args* args);

typedef struct gatherops_farthest_points_args {
  size_t struct_size;
  const gatherops_tensor* points;
  const gatherops_tensor* rows;
  const gatherops_tensor* point_offsets;
} gatherops_farthest_points_args;

gatherops_status gatherops_farthest_points(const gatherops_context* context,
                                           const gatherops_farthest_points_args* args);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*,readability-identifier-naming)
