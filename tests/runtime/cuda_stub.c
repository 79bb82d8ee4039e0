/* A CUDA driver with one H100 that runs nothing, and counts its launches. Each function returns 0 for success. */

#define IGNORED(name) int name(void) { return 0; }
#define GIVES(name, type, value) int name(type *result) { *result = value; return 0; }
#define MAX_THREADS_PER_BLOCK 0

int launches;
int widths; /* Bit n is set once a TMA descriptor has had a box 8n elements wide. */

int cuLaunchKernelEx(void) { launches++; return 0; }
int cuTensorMapEncodeTiled(void *map, int type, int rank, void *base, void *shape, void *strides, int *box) {
    widths |= 1 << box[0] / 8;
    return 0;
}
int cuFuncGetAttribute(int *value, int which) { *value = which == MAX_THREADS_PER_BLOCK ? 1024 : 0; return 0; }
int cuPointerGetAttribute(void **on_device, int which, void *pointer) { *on_device = pointer; return 0; }

GIVES(cuCtxGetCurrent, void *, &launches)
GIVES(cuModuleLoadData, void *, &launches)
GIVES(cuModuleGetFunction, void *, &launches)
GIVES(cuDeviceGetAttribute, int, 227 * 1024) /* Only the size of shared memory is used. */
GIVES(cuDriverGetVersion, int, 13000)

IGNORED(cuCtxGetDevice)
IGNORED(cuCtxGetLimit)
IGNORED(cuCtxSetCurrent)
IGNORED(cuCtxSetLimit)
IGNORED(cuDeviceGet)
IGNORED(cuDevicePrimaryCtxRetain)
IGNORED(cuFuncSetAttribute)
IGNORED(cuFuncSetCacheConfig)
IGNORED(cuGetErrorString)
IGNORED(cuModuleUnload)
IGNORED(cuStreamIsCapturing)
