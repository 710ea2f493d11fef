# The programs, and the client as the package `embedshard` with the target `embedshard::client`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(headers ${CMAKE_INSTALL_INCLUDEDIR}/embedshard)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/embedshard)

set_target_properties(embedshard embedshard-server PROPERTIES
  INSTALL_RPATH $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
install(TARGETS embedshard embedshard-server)

set_target_properties(embedshard_client PROPERTIES EXPORT_NAME client)
target_compile_features(embedshard_client INTERFACE cxx_std_20)
install(TARGETS embedshard_client embedshard_kernels embedshard_proto embedshard_tables
  EXPORT embedshard-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT embedshard-targets NAMESPACE embedshard:: DESTINATION ${package})

# The public header, with all that it includes. Their includes gain the prefix embedshard/, so that
# they cannot meet a user's own client/ or proto/.
install(FILES client/include/embedshard/client.h DESTINATION ${headers})
foreach(header IN ITEMS
    client/checkpoint client/fleet client/options client/shard_status client/statistics
    client/table client/writer kernels/host_device kernels/initializer kernels/optimizer
    kernels/pooling kernels/status_macros kernels/views proto/table_definition)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${header}.h DESTINATION ${headers}/${folder})
endforeach()
install(CODE "set(headers \"${headers}\")")
install(CODE [[
  cmake_path(ABSOLUTE_PATH headers BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}")
  file(GLOB_RECURSE installed "$ENV{DESTDIR}${headers}/*.h")
  foreach(header IN LISTS installed)
    file(READ "${header}" text)
    string(REGEX REPLACE "#include \"(client|kernels|proto)/" "#include \"embedshard/\\1/"
      text "${text}")
    file(WRITE "${header}" "${text}")
  endforeach()
]])

write_basic_package_version_file(embedshard-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/embedshard-config.cmake ${PROJECT_BINARY_DIR}/embedshard-config-version.cmake
  DESTINATION ${package})
