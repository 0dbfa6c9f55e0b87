// ONNX Runtime's CUDA provider makes handles of cuBLAS for every session. With these
// preloaded it can start, and run the graphs that have only our nodes and copies.

static int idle;

#pragma GCC visibility push(default)
extern "C" {

int cublasCreate_v2(void** handle) { return *handle = &idle, 0; }
int cublasDestroy_v2(void* /*handle*/) { return 0; }
int cublasSetStream_v2(void* /*handle*/, void* /*stream*/) { return 0; }
int cublasLtCreate(void** handle) { return *handle = &idle, 0; }
int cublasLtDestroy(void* /*handle*/) { return 0; }
}
#pragma GCC visibility pop
