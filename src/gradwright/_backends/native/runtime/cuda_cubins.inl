// Compiles a variant of a CUDA kernel, through the cache of built libraries.
//
// An entry is `gradwright_runtime_cuda/<entry>.cubin`, with its hash in `<entry>.cubin.sha1` and all of its source in
// `<entry>.cubin.cu`. A shipped file runs without our Python, so this repeats where `libraries/cache.py` has the folder.
// Compiling is quick, so a cache that can't be used is no error.

namespace gw::inline abi3 {
namespace {

constexpr std::string_view kCudaHeader =
#include "cuda_header.inl"
    ;

GW_RARE std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// Whoever can put a cubin there can run code on our tensors.
GW_RARE bool is_private(const std::string& folder, const std::string& parent) {
  struct stat own, above;
  if (stat(folder.c_str(), &own) || stat(parent.c_str(), &above)) return false;
  return !(own.st_mode & S_IWOTH) && !(above.st_mode & S_IWOTH && own.st_uid != getuid() && own.st_uid != 0);
}

// Empty if there is none to be had.
GW_RARE std::string cubin_folder() {
  std::string root = variable("GRADWRIGHT_CACHE_DIR"), caches = variable("XDG_CACHE_HOME"), home = variable("HOME");
  if (root.empty() && caches.empty() && home.empty()) return "";
  if (root.empty()) root = (caches.empty() ? home + "/.cache" : caches) + "/gradwright";
  std::string folder = root + "/gradwright_runtime_cuda/";
  for (size_t end = 0; (end = folder.find('/', end + 1)) != std::string::npos;) mkdir(folder.substr(0, end).c_str(), 0700);
  return is_private(folder, root) ? folder : "";
}

GW_RARE std::string read_file(const std::string& path) {
  std::string content;
  if (FILE* file = std::fopen(path.c_str(), "rb")) {
    char block[4096];
    while (size_t count = std::fread(block, 1, sizeof(block), file)) content.append(block, count);
    std::fclose(file);
  }
  return content;
}

// Other processes see all of it or nothing.
GW_RARE void write_file(const std::string& path, const std::string& content) {
  std::string scratch = path + ".XXXXXX";
  int file = mkstemp(scratch.data());
  if (file < 0) return;
  bool is_whole = ::write(file, content.data(), content.size()) == static_cast<ssize_t>(content.size());
  if (close(file) || !is_whole || std::rename(scratch.c_str(), path.c_str())) unlink(scratch.c_str());
}

// The driver's handle of the kernel. `definitions` are the macros of its variant. The device's context must be bound.
GW_RARE void* load_kernel(const Gpu& gpu, const std::string& definitions, const char* kernel) {
  std::string source = c10::str(definitions, "\n", kCudaHeader, "\n", kernel);
  std::string entry = "gradwright_" + c10::sha1(c10::str(gpu.nvrtc.release(), " ", gpu.architecture, source)).str().substr(0, 24);
  source.insert(0, "#define GW_ENTRY(name) " + entry + "\n");
  std::string folder = cubin_folder(), path = folder + entry + ".cubin", cubin = folder.empty() ? "" : read_file(path);
  if (!cubin.empty() && c10::sha1(cubin).str() == read_file(path + ".sha1")) {
    // The entry that was used longest ago goes first.
    utimes(path.c_str(), nullptr);
  } else {
    cubin = gpu.nvrtc.cubin(source, gpu.architecture);
    if (!folder.empty()) {
      write_file(path + ".cu", source);
      write_file(path + ".sha1", c10::sha1(cubin).str());
      write_file(path, cubin);
    }
  }
  void *module = nullptr, *function = nullptr;
  gpu.driver.check(gpu.driver.load_module(&module, cubin.data()), "load it");
  gpu.driver.check(gpu.driver.function(&function, module, entry.c_str()), "find it");
  return function;
}

}  // namespace
}  // namespace gw::inline abi3
