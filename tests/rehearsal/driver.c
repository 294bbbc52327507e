// Stands in for libcuda. It runs nothing, notes each launch, and refuses what the real driver refuses of a TMA tile.
#include <cuda.h>
#include <stdint.h>

enum { CAPACITY = 4096, SHARED_BYTES = 227 << 10 };

int rehearsal_launch_count;
uint64_t rehearsal_launches[CAPACITY];  // each one's function, in a ring
static uintptr_t handles;

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  if (config->gridDimY > 65535 || config->gridDimZ > 65535 || config->sharedMemBytes > SHARED_BYTES) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  rehearsal_launches[rehearsal_launch_count++ % CAPACITY] = (uintptr_t)function;
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  int is_valid = (uintptr_t)address % 16 == 0;
  for (cuuint32_t axis = 0; axis < rank; axis++) {
    is_valid &= sizes[axis] > 0 && box[axis] <= 256 && (axis + 1 == rank || strides[axis] % 16 == 0);
  }
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = 0; break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
    default: *value = SHARED_BYTES;
  }
  return CUDA_SUCCESS;
}

#define ANSWER(declaration, effect) \
  CUresult declaration {            \
    effect;                         \
    return CUDA_SUCCESS;            \
  }

ANSWER(cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function),
       *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)
ANSWER(cuModuleLoadData(CUmodule *module, const void *image), *module = (CUmodule)++handles)
ANSWER(cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name), *function = (CUfunction)module)
ANSWER(cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer),
       *(CUdeviceptr *)value = pointer)
ANSWER(cuCtxGetCurrent(CUcontext *context), *context = (CUcontext)1)
ANSWER(cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device), *context = (CUcontext)1)
ANSWER(cuCtxGetDevice(CUdevice *device), *device = 0)
ANSWER(cuDeviceGet(CUdevice *device, int ordinal), *device = 0)
ANSWER(cuDeviceGetCount(int *count), *count = 1)
ANSWER(cuDriverGetVersion(int *version), *version = 13000)
ANSWER(cuCtxGetLimit(size_t *value, CUlimit limit), *value = 0)
ANSWER(cuGetErrorString(CUresult error, const char **text), *text = "refused by the recording driver")
ANSWER(cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status), *status = CU_STREAM_CAPTURE_STATUS_NONE)
ANSWER(cuInit(unsigned flags), )
ANSWER(cuCtxSetCurrent(CUcontext context), )
ANSWER(cuCtxSetLimit(CUlimit limit, size_t value), )
ANSWER(cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value), )
ANSWER(cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config), )
ANSWER(cuModuleUnload(CUmodule module), )
