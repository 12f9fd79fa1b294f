// Stands in for libcuda.so.1. It refuses what the real one would, and runs each kernel in the emulator.
#include <string.h>

namespace {

enum { kInvalidValue = 1, kInvalidImage = 200, kInvalidContext = 201, kInvalidHandle = 400, kNotFound = 500, kLaunchFailed = 719, kCapturing = 900 };

using Run = bool (*)(const void* argument, unsigned blocks, bool reversed);
struct Function {
  Run run;
  void* context;
};

char contexts[2];
// A new thread has no context.
thread_local void* stack[8];
thread_local int depth;

void* current() { return depth ? stack[depth - 1] : nullptr; }

}  // namespace

extern "C" {

// The tests set these,
Run (*build)(const char* entry);
long capturing, reversed, release = 13000;
// and read these.
long launches, last_stream, last_device;

int cuInit(unsigned) { return 0; }
// NVRTC looks for the driver's own cache through this.
int cuGetExportTable(const void** table, const void*) { return *table = nullptr, kNotFound; }
int cuDriverGetVersion(int* version) { return *version = release, 0; }
int cuGetErrorString(int, const char** text) { return *text = "the stand-in refuses", 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? 9 : 0, 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { return *context = contexts + device, 0; }
int cuCtxGetCurrent(void** context) { return *context = current(), 0; }
int cuCtxPushCurrent_v2(void* context) { return depth == 8 ? kInvalidValue : (stack[depth++] = context, 0); }
int cuCtxPopCurrent_v2(void** context) { return depth ? (*context = stack[--depth], 0) : kInvalidContext; }
int cuStreamIsCapturing(void*, int* status) { return current() ? (*status = capturing, 0) : kInvalidContext; }

int cuModuleLoadData(void** module, const void* image) {
  *module = current();
  return !current() ? kInvalidContext : capturing ? kCapturing : memcmp(image, "\177ELF", 4) ? kInvalidImage : 0;
}

int cuModuleGetFunction(void** function, void* module, const char* entry) {
  Run run = build(entry);
  return run ? (*function = new Function{run, module}, 0) : kNotFound;
}

int cuLaunchKernel(void* handle, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
                   unsigned block_z, unsigned, void* stream, void** arguments, void**) {
  const auto& function = *static_cast<Function*>(handle);
  if (function.context != current()) return kInvalidHandle;
  if (!blocks || threads != 256 || grid_y * grid_z * block_y * block_z != 1) return kInvalidValue;
  ++launches, last_stream = reinterpret_cast<long>(stream), last_device = static_cast<char*>(current()) - contexts;
  return function.run(arguments[0], blocks, reversed) ? 0 : kLaunchFailed;
}

}  // extern "C"
