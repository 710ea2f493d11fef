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
set(rooms base kernels table proto wire wire_credentials wire_lanes wire_local wire_stored client
  client_admin client_carriers client_carriers_lanes client_carriers_shared client_files
  client_include client_routing client_session client_transport client_update)
list(TRANSFORM rooms PREPEND embedshard_)
install(TARGETS ${rooms}
  EXPORT embedshard-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT embedshard-targets NAMESPACE embedshard:: DESTINATION ${package})

# The component `in_process`, which needs the server's libraries too.
set_target_properties(embedshard_in_process PROPERTIES EXPORT_NAME in_process)
set(rooms storage engine writers state metrics request store checkpoint arbiter replication resizing
  peers rpc grpc local lanes host)
list(TRANSFORM rooms PREPEND embedshard_server_)
install(TARGETS embedshard_in_process embedshard_base_log embedshard_health embedshard_services
  ${rooms} EXPORT embedshard-in-process)
install(EXPORT embedshard-in-process NAMESPACE embedshard:: DESTINATION ${package})

# The public headers, with all that they include. Their includes gain the prefix embedshard/, so that
# they cannot meet a user's own base/ or table/.
install(DIRECTORY client/include/embedshard/ DESTINATION ${headers})
foreach(header IN ITEMS
    base/status_macros kernels/host_device kernels/initializer kernels/optimizer kernels/pooling
    kernels/views table/definition)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${header}.h DESTINATION ${headers}/${folder})
endforeach()
install(CODE "set(headers \"${headers}\")")
install(CODE [[
  cmake_path(ABSOLUTE_PATH headers BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}")
  file(GLOB_RECURSE installed "$ENV{DESTDIR}${headers}/*.h")
  foreach(header IN LISTS installed)
    file(READ "${header}" text)
    string(REGEX REPLACE "#include \"(base|kernels|table)/" "#include \"embedshard/\\1/"
      text "${text}")
    file(WRITE "${header}" "${text}")
  endforeach()
]])

write_basic_package_version_file(embedshard-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/embedshard-config.cmake ${PROJECT_BINARY_DIR}/embedshard-config-version.cmake
  DESTINATION ${package})
