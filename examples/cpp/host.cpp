// Loads a shipped model, portable or native, and runs forward and backward. It needs libtorch and nothing else.
//
//   host MODEL.pt SIZE...
//
// The input has those sizes, and values evenly spaced from -1 to 1.
#include <dlfcn.h>
#include <torch/script.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <regex>
#include <sstream>

// A portable model has no folder. A native one lists its libraries, in order, in the folder's manifest.
void load_operators(const std::string& model) {
  std::filesystem::path folder = std::filesystem::absolute(model + ".ops");
  std::stringstream manifest;
  manifest << std::ifstream(folder / "manifest.json").rdbuf();
  // The names need no escapes, so this does without a JSON library.
  std::string text = manifest.str();
  size_t start = text.find("\"libraries\"");
  if (start == std::string::npos) return;
  std::string list = text.substr(start, text.find(']', start) - start);
  std::regex name(R"(\w+\.so)");
  for (std::sregex_iterator match(list.begin(), list.end(), name), end; match != end; ++match) {
    if (!dlopen((folder / match->str()).c_str(), RTLD_NOW)) throw std::runtime_error(dlerror());
  }
}

void print(const std::string& label, const at::Tensor& tensor) {
  std::cout << label << ":";
  at::Tensor flat = tensor.detach().flatten();
  for (int64_t i = 0; i < flat.numel(); ++i) std::cout << " " << flat[i].item<double>();
  std::cout << "\n";
}

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: host MODEL.pt SIZE...\n";
    return 2;
  }
  try {
    load_operators(argv[1]);
    torch::jit::Module model = torch::jit::load(argv[1]);

    std::vector<int64_t> sizes;
    for (int i = 2; i < argc; ++i) sizes.push_back(std::stoll(argv[i]));
    at::Tensor input = at::linspace(-1, 1, c10::multiply_integers(sizes)).view(sizes).requires_grad_();
    at::Tensor output = model.forward({input}).toTensor();
    output.square().sum().backward();

    print("output", output);
    if (input.grad().defined()) print("input.grad", input.grad());
    for (const auto& parameter : model.named_parameters()) {
      if (parameter.value.grad().defined()) print(parameter.name + ".grad", parameter.value.grad());
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
