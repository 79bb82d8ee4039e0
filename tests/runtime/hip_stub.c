/* A HIP runtime with one card that runs nothing. It hands each launch to `on_launch`, which hip_job.py sets. */

#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <string.h>

char arch[64];
int wave_size, shared_bytes;
void (*on_launch)(void *function, unsigned grid, unsigned threads, unsigned shared, void *stream, void **arguments);

static hipError_t properties(hipDeviceProp_t *card, int device) {
  memset(card, 0, sizeof *card);
  strcpy(card->gcnArchName, arch);
  card->warpSize = wave_size;
  card->sharedMemPerBlock = shared_bytes;
  return hipSuccess;
}

static hipError_t new_handle(size_t *handle) {
  static size_t handles;
  *handle = ++handles;
  return hipSuccess;
}

static hipError_t function_attribute(int *value, hipFunction_attribute which, void *function) {
  *value = which == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return hipSuccess;
}

static hipError_t device_pointer(void **found, hipPointer_attribute which, void *pointer) {
  *found = pointer;
  return hipSuccess;
}

static hipError_t launch(void *function, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
                         unsigned threads_z, unsigned shared, void *stream, void **arguments, void **extra) {
  on_launch(function, x * y * z, threads_x * threads_y * threads_z, shared, stream, arguments);
  return hipSuccess;
}

static hipError_t succeed(void) { return hipSuccess; }

hipError_t hipDriverGetVersion(int *version) {
  *version = HIP_VERSION;
  return hipSuccess;
}

hipError_t hipGetProcAddress(const char *name, void **found, int version, uint64_t flags,
                             hipDriverProcAddressQueryResult *status) {
  *found = strstr(name, "hipGetDeviceProperties")    ? (void *)properties
           : !strcmp(name, "hipModuleLoadDataEx")    ? (void *)new_handle
           : !strcmp(name, "hipModuleGetFunction")   ? (void *)new_handle
           : !strcmp(name, "hipFuncGetAttribute")    ? (void *)function_attribute
           : !strcmp(name, "hipPointerGetAttribute") ? (void *)device_pointer
           : !strcmp(name, "hipModuleLaunchKernel")  ? (void *)launch
                                                     : (void *)succeed;
  return hipSuccess;
}
