# The room's own target is the file that knows no Python, so that a C++ test can hold it to a GPU's
# rules.
embedshard_room(NAME embedshard_host_mirror SOURCES host_mirror.cc
  USES client/api client/in_process server/flags)

if(NOT EMBEDSHARD_PYTHON)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module GLOBAL)
# pip gives a build its own nanobind. Otherwise it is the one that scripts/setup installs.
file(GLOB installed_nanobind ${PROJECT_SOURCE_DIR}/.tools/venv/lib/*/site-packages/nanobind)
find_package(nanobind CONFIG REQUIRED PATHS ${installed_nanobind})

file(GLOB installed_dlpack ${PROJECT_SOURCE_DIR}/.tools/venv/lib/*/site-packages)
find_path(EMBEDSHARD_DLPACK_INCLUDE dlpack/dlpack.h REQUIRED NO_CACHE NO_DEFAULT_PATH
  PATHS ${CMAKE_PREFIX_PATH} ${Python_SITELIB} ${installed_dlpack} PATH_SUFFIXES tvm_ffi/include)

file(GLOB bindings CONFIGURE_DEPENDS *.cc bind/*.cc)
list(FILTER bindings EXCLUDE REGEX "/host_mirror\\.cc$")
embedshard_define_version()
nanobind_add_module(embedshard_python NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN embedshard ${bindings})
target_include_directories(embedshard_python SYSTEM PRIVATE ${EMBEDSHARD_DLPACK_INCLUDE})
target_link_libraries(embedshard_python PRIVATE
  embedshard_host_mirror absl::cleanup absl::synchronization)
# PyTorch and grpcio have their own protobuf and Abseil, so the module exports none of ours.
target_link_options(embedshard_python PRIVATE LINKER:--exclude-libs,ALL)
add_dependencies(embedshard_python embedshard embedshard-server)

# BUILD/python can go on PYTHONPATH: the module lies there among links to the sources.
set(package ${PROJECT_BINARY_DIR}/python/embedshard)
set_target_properties(embedshard_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})

if(SKBUILD)
  set_target_properties(embedshard_python PROPERTIES INSTALL_RPATH $ORIGIN/lib)
  set_target_properties(embedshard embedshard-server PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
  install(TARGETS embedshard_python DESTINATION embedshard)
  install(TARGETS embedshard embedshard-server embedshard_kernels
    RUNTIME DESTINATION embedshard/bin LIBRARY DESTINATION embedshard/lib)
  return()
endif()

# A bundle takes the module of this Python, though the folder may have others from earlier builds.
file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/python-module.txt CONTENT
  "python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR} $<TARGET_FILE:embedshard_python>\n")

file(GLOB sources CONFIGURE_DEPENDS embedshard/*.py embedshard/*.pyi embedshard/py.typed)
file(MAKE_DIRECTORY ${package})
foreach(source IN LISTS sources ITEMS ${CMAKE_CURRENT_SOURCE_DIR}/embedshard/torch)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()
