# A program as a user of the release wrote it. It uses all that <embedshard/client.h> offered, and is
# built against an install. Add to it at each release, and never edit it to make it compile.
cmake_minimum_required(VERSION 3.25)
project(outside CXX)

find_package(embedshard 0.1 REQUIRED)
add_executable(outside calls.cc main.cc types.cc)
target_compile_options(outside PRIVATE -Werror=narrowing)
target_link_libraries(outside PRIVATE embedshard::client)
