# Builds this model's operators from source. It needs PyTorch or libtorch, and not gradwright:
#
#   cmake -S . -B build -DCMAKE_PREFIX_PATH="$(python -c 'import torch; print(torch.utils.cmake_prefix_path)')"
#   cmake --build build
#
# The libraries in build/ then have the names that manifest.json lists, and can replace those beside this file.
cmake_minimum_required(VERSION 3.18)
project(gradwright_operators CXX)
find_package(Torch REQUIRED)

macro(gradwright_system name own_name own_folder libraries)
  if(CMAKE_SYSTEM_NAME STREQUAL "${name}")
    set(GRADWRIGHT_OWN_NAME "${own_name}")
    set(GRADWRIGHT_OWN_FOLDER "${own_folder}")
    set(GRADWRIGHT_LIBRARIES "${libraries}")
  endif()
endmacro()

@@systems
if(NOT GRADWRIGHT_OWN_FOLDER)
  message(FATAL_ERROR "These operators can't be built for ${CMAKE_SYSTEM_NAME}")
endif()

function(gradwright_library target file source)
  add_library(${target} SHARED ${source})
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${file} PREFIX "" SUFFIX "" NO_SONAME ON
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "${GRADWRIGHT_OWN_FOLDER}")
  target_link_options(${target} PRIVATE "${GRADWRIGHT_OWN_NAME}${file}")
endfunction()

function(gradwright_runtime name file)
  gradwright_library(${name} ${file} ${name}/runtime.cpp)
  target_compile_options(${name} PRIVATE @@runtime_flags)
  target_include_directories(${name} PUBLIC ${name})
  target_link_libraries(${name} PRIVATE torch ${GRADWRIGHT_LIBRARIES})
endfunction()

function(gradwright_function name file runtime)
  gradwright_library(${name} ${file} ${name}.cpp)
  target_compile_options(${name} PRIVATE @@function_flags)
  target_link_libraries(${name} PRIVATE ${runtime})
endfunction()

@@targets
