# cmake -S examples/cpp -B build -DCMAKE_PREFIX_PATH="$(python -c 'import torch; print(torch.utils.cmake_prefix_path)')"
# cmake --build build
# With a CUDA build of torch, find_package needs the CUDA toolkit too.
# With conda's, use conda's compiler, or add -DCMAKE_EXE_LINKER_FLAGS="-L$CONDA_PREFIX/lib".
cmake_minimum_required(VERSION 3.18)
project(host CXX)
find_package(Torch REQUIRED)

add_executable(host host.cpp)
set_target_properties(host PROPERTIES CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON)
target_link_libraries(host PRIVATE torch ${CMAKE_DL_LIBS})
