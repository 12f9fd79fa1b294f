// NVIDIA's driver and NVRTC, opened at first use. Their few functions are declared here, so no CUDA header is needed.

namespace gw::inline abi3 {
namespace {

template <class Signature>
struct Symbol {
  Symbol(void* library, const char* name, bool& found) : call(reinterpret_cast<Signature*>(library ? dlsym(library, name) : nullptr)) {
    found &= call != nullptr;
  }
  template <class... Args>
  auto operator()(Args... args) const { return call(args...); }

  Signature* call;
};

std::string folder_holding(void* code) {
  Dl_info info;
  std::string path = dladdr(code, &info) && info.dli_fname ? info.dli_fname : "";
  return path.substr(0, path.rfind('/') + 1);
}

// Each function returns zero or an error code.
struct Driver {
  // Null if there is none. A build of PyTorch for AMD calls its devices CUDA too.
  static const Driver* get() {
    static const Driver driver{dlopen("libcuda.so.1", RTLD_NOW)};
    static const bool works = driver.found && !at::detail::getCUDAHooks().hasROCM() && driver.init(0u) == 0;
    return works ? &driver : nullptr;
  }

  void check(int code, const char* action) const {
    const char* text = nullptr;
    if (code) error_text(code, &text);
    TORCH_CHECK(code == 0, "CUDA failed to ", action, " (", text ? text : "an unknown error", ")");
  }

  void* library;
  bool found = true;
  Symbol<int(unsigned)> init{library, "cuInit", found};
  Symbol<int(int*)> version{library, "cuDriverGetVersion", found};
  Symbol<int(int, const char**)> error_text{library, "cuGetErrorString", found};
  Symbol<int(int*, int)> device{library, "cuDeviceGet", found};
  Symbol<int(int*, int, int)> attribute{library, "cuDeviceGetAttribute", found};
  Symbol<int(void**, int)> retain_primary{library, "cuDevicePrimaryCtxRetain", found};
  Symbol<int(void**)> current_context{library, "cuCtxGetCurrent", found};
  Symbol<int(void*)> push_context{library, "cuCtxPushCurrent_v2", found};
  Symbol<int(void**)> pop_context{library, "cuCtxPopCurrent_v2", found};
  Symbol<int(void*, int*)> is_capturing{library, "cuStreamIsCapturing", found};
  Symbol<int(void**, const void*)> load_module{library, "cuModuleLoadData", found};
  Symbol<int(void**, void*, const char*)> function{library, "cuModuleGetFunction", found};
  Symbol<int(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**)> launch{
      library, "cuLaunchKernel", found};
};

struct Nvrtc {
  // Null if there is none.
  static const Nvrtc* get(const Driver& driver) {
    static const Nvrtc nvrtc{open(driver)};
    static const bool works = nvrtc.found && nvrtc.load_builtins();
    return works ? &nvrtc : nullptr;
  }

  // The one that PyTorch has loaded comes first, and then the one that its wheel brings. None may be newer than the driver.
  GW_RARE static void* open(const Driver& driver) {
    int version = 0;
    driver.version(&version);
    std::string torch = folder_holding(reinterpret_cast<void*>(&c10::get_default_dtype_as_scalartype));
    for (int mode : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
      for (int major = version / 1000; major >= 11; --major) {
        std::string number = std::to_string(major), name = "libnvrtc.so." + (major == 11 ? "11.2" : number);
        std::string wheels = torch + "../../nvidia/";
        for (const std::string& folder : {wheels + "cu" + number + "/lib/", wheels + "cuda_nvrtc/lib/", torch, std::string()}) {
          if (void* library = dlopen((folder + name).c_str(), mode)) return library;
        }
      }
    }
    return nullptr;
  }

  std::string release() const {
    int major = 0, minor = 0;
    version(&major, &minor);
    return std::to_string(major) + "." + std::to_string(minor);
  }

  // NVRTC opens these by their bare name, and in a wheel they aren't on the search path.
  GW_RARE bool load_builtins() const {
    dlopen((folder_holding(reinterpret_cast<void*>(version.call)) + "libnvrtc-builtins.so." + release()).c_str(), RTLD_NOW);
    return true;
  }

  GW_RARE std::string cubin(const std::string& source, int architecture) const {
    void* program = nullptr;
    TORCH_CHECK(create(&program, source.c_str(), "kernel.cu", 0, nullptr, nullptr) == 0, "NVRTC doesn't start");
    auto cleanup = c10::make_scope_exit([&] { destroy(&program); });
    std::string target = "--gpu-architecture=sm_" + std::to_string(architecture);
    const char* options[] = {target.c_str(), "--std=c++17", "--disable-warnings"};
    bool has_failed = compile(program, static_cast<int>(std::size(options)), options) != 0;
    size_t size = 0;
    (has_failed ? log_size : cubin_size)(program, &size);
    std::string result(size, '\0');
    if (size) (has_failed ? copy_log : copy_cubin)(program, result.data());
    TORCH_CHECK(!has_failed && size, "NVRTC ", release(), " can't compile it: ", result.substr(0, result.find('\n')).c_str());
    return result;
  }

  void* library;
  bool found = true;
  Symbol<int(int*, int*)> version{library, "nvrtcVersion", found};
  Symbol<int(void**, const char*, const char*, int, const char**, const char**)> create{library, "nvrtcCreateProgram", found};
  Symbol<int(void**)> destroy{library, "nvrtcDestroyProgram", found};
  Symbol<int(void*, int, const char**)> compile{library, "nvrtcCompileProgram", found};
  Symbol<int(void*, size_t*)> log_size{library, "nvrtcGetProgramLogSize", found}, cubin_size{library, "nvrtcGetCUBINSize", found};
  Symbol<int(void*, char*)> copy_log{library, "nvrtcGetProgramLog", found}, copy_cubin{library, "nvrtcGetCUBIN", found};
};

// One device, as PyTorch numbers them.
struct Gpu {
  // Null if kernels can't be compiled or launched. PyTorch has a tensor there, so the primary context exists.
  static const Gpu* get(c10::Device device) {
    static std::atomic<const Gpu*> known[std::numeric_limits<c10::DeviceIndex>::max() + 1];
    auto& entry = known[device.index()];
    if (const Gpu* gpu = entry.load()) return gpu;
    const Driver* driver = Driver::get();
    const Nvrtc* nvrtc = driver ? Nvrtc::get(*driver) : nullptr;
    constexpr int kMajor = 75, kMinor = 76;
    int handle = 0, major = 0, minor = 0;
    void* context = nullptr;
    if (!nvrtc || driver->device(&handle, static_cast<int>(device.index())) || driver->attribute(&major, kMajor, handle) ||
        driver->attribute(&minor, kMinor, handle) || driver->retain_primary(&context, handle)) {
      return nullptr;
    }
    return entry = new Gpu{*driver, *nvrtc, device, context, 10 * major + minor};
  }

  const Driver& driver;
  const Nvrtc& nvrtc;
  c10::Device device;
  void* context;
  int architecture;
};

// Makes a device's primary context current for a scope. A thread of the autograd engine may have none at all.
class BoundContext {
 public:
  explicit BoundContext(const Gpu& gpu) : driver_(gpu.driver) {
    void* current = nullptr;
    is_pushed_ = driver_.current_context(&current) || current != gpu.context;
    if (is_pushed_) driver_.check(driver_.push_context(gpu.context), "bind the device's context");
  }
  BoundContext(const BoundContext&) = delete;
  ~BoundContext() {
    void* popped = nullptr;
    if (is_pushed_) driver_.pop_context(&popped);
  }

 private:
  const Driver& driver_;
  bool is_pushed_;
};

}  // namespace
}  // namespace gw::inline abi3
