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
  EXPORT embedshard-targets INCLUDES DESTINATION ${headers})
install(EXPORT embedshard-targets NAMESPACE embedshard:: DESTINATION ${package})

# fleet.h and writer.h, with all that they include.
set(public checkpoint fleet options shard_status statistics table writer)
list(TRANSFORM public REPLACE ".+" "client/\\0.h")
install(FILES ${public} DESTINATION ${headers}/client)
install(FILES proto/table_definition.h DESTINATION ${headers}/proto)
install(DIRECTORY kernels DESTINATION ${headers}
  FILES_MATCHING PATTERN *.h PATTERN cpu EXCLUDE PATTERN cuda EXCLUDE)

write_basic_package_version_file(embedshard-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/embedshard-config.cmake ${PROJECT_BINARY_DIR}/embedshard-config-version.cmake
  DESTINATION ${package})
