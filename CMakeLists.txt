cmake_minimum_required(VERSION 3.18...4.0)
project(headwise LANGUAGES NONE)

option(HEADWISE_DRIVER "Build the tests' driver program in place of the Python module" OFF)
option(HEADWISE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(HEADWISE_WIDE "Build only the baseline kernels, with the vector and tile sizes of AVX-512" OFF)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(WARNING "The CPU core needs GCC or Clang on Linux or macOS. headwise will run on PyTorch's kernels.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(csrc)
set(optimise -O3)
if(HEADWISE_SANITIZE)
  set(optimise -O1)
  add_compile_definitions(HEADWISE_SANITIZE)
  add_compile_options(-g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

# nanobind optimises its target for size, so everything but the bindings is in a library of its own.
add_library(core STATIC
  csrc/attention/mask.cpp
  csrc/linear/dispatch.cpp csrc/linear/matrix.cpp csrc/linear/projection.cpp
  csrc/model/attend.cpp csrc/model/batch.cpp csrc/model/biases.cpp csrc/model/cache.cpp csrc/model/layer.cpp
  csrc/model/stack.cpp csrc/model/sublayers.cpp
  csrc/runtime/digest.cpp csrc/runtime/fields.cpp csrc/runtime/memory.cpp csrc/runtime/mersenne.cpp
  csrc/runtime/request.cpp csrc/runtime/threads.cpp)
target_compile_options(core PRIVATE ${optimise} -Wall -Wextra)

function(add_kernels folder name)
  add_library(${folder}_${name} OBJECT csrc/${folder}/kernels.cpp)
  target_compile_options(${folder}_${name} PRIVATE
                         ${optimise} -Wall -Wextra -Wno-psabi -ffp-contract=off -DHEADWISE_ISA=${name} ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:${folder}_${name}>)
endfunction()

function(add_instruction_set name)
  add_kernels(runtime ${name} ${ARGN})
  add_kernels(linear ${name} ${ARGN})
endfunction()

add_instruction_set(baseline)
include(CheckCXXCompilerFlag)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" targets_x86)
check_cxx_symbol_exists(__aarch64__ "" targets_arm)
if(HEADWISE_WIDE)
  add_compile_definitions(HEADWISE_WIDE)
elseif(targets_x86)
  set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  set(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c -mprfchw -mprefer-vector-width=512
      $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> -Wno-uninitialized) # GCC 12 warns of its own headers
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx512})
  add_kernels(linear avx512_vnni ${avx512} -mavx512vnni -DHEADWISE_DOT)
  check_cxx_compiler_flag(-mavxvnni knows_avx_vnni)
  if(knows_avx_vnni)
    add_kernels(linear avx2_vnni ${avx2} -mavxvnni -DHEADWISE_DOT)
    target_compile_definitions(core PRIVATE HEADWISE_AVX_VNNI)
  endif()
elseif(targets_arm)
  add_instruction_set(neon -DHEADWISE_NEON)
  add_kernels(linear neon_dot -march=armv8.2-a+dotprod -DHEADWISE_NEON -DHEADWISE_DOT)
endif()

if(HEADWISE_DRIVER)
  find_package(Threads REQUIRED)
  add_executable(driver tests/backends/driver.cpp)
  target_link_libraries(driver PRIVATE core Threads::Threads)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_core csrc/runtime/bindings.cpp csrc/runtime/tensors.cpp)
target_link_libraries(_core PRIVATE core)
install(TARGETS _core LIBRARY DESTINATION headwise)
