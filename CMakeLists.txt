cmake_minimum_required(VERSION 3.18)
project(wave_lang_launcher LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)
nanobind_add_module(_native NB_DOMAIN wave_lang NOMINSIZE ${sources})
# Formulas wrap on overflow, as the kernels' own index arithmetic does.
target_compile_options(_native PRIVATE -Wall -Wextra -fwrapv)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
