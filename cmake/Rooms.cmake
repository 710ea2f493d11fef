# Declares the calling folder as a room: a target made of the folder's .cc files, which may include
# only its own headers and those of the rooms that it USES, directly or through them. Those must have
# been declared before. scripts/rooms.py checks the includes against BUILD/rooms.txt.
#
#   embedshard_room(USES base table PUBLIC absl::status PRIVATE absl::cleanup)
#
# The target of server/engine is embedshard_server_engine, and a static library, unless NAME or KIND
# (SHARED, INTERFACE or PROGRAM) say otherwise. SOURCES replaces the folder's files.
set(EMBEDSHARD_ROOMS_FILE ${PROJECT_BINARY_DIR}/rooms.txt)
file(WRITE ${EMBEDSHARD_ROOMS_FILE} "")

function(embedshard_room)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "NAME;KIND" "SOURCES;USES;PUBLIC;PRIVATE")
  file(RELATIVE_PATH room ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  if(NOT arg_NAME)
    string(REPLACE "/" "_" arg_NAME embedshard_${room})
  endif()
  if(NOT arg_SOURCES)
    file(GLOB arg_SOURCES CONFIGURE_DEPENDS *.cc)
  endif()

  set(scope PUBLIC)
  if(arg_KIND STREQUAL "PROGRAM")
    add_executable(${arg_NAME} ${arg_SOURCES})
  elseif(arg_KIND STREQUAL "INTERFACE")
    add_library(${arg_NAME} INTERFACE)
    set(scope INTERFACE)
  elseif(arg_KIND STREQUAL "SHARED")
    add_library(${arg_NAME} SHARED ${arg_SOURCES})
  else()
    add_library(${arg_NAME} STATIC ${arg_SOURCES})
  endif()

  foreach(used IN LISTS arg_USES)
    get_property(target GLOBAL PROPERTY EMBEDSHARD_ROOM_${used})
    if(NOT target)
      message(FATAL_ERROR "${room} uses ${used}, which is no room, or is declared after it.")
    endif()
    target_link_libraries(${arg_NAME} ${scope} ${target})
  endforeach()
  target_link_libraries(${arg_NAME} ${scope} ${arg_PUBLIC})
  if(arg_PRIVATE)
    target_link_libraries(${arg_NAME} PRIVATE ${arg_PRIVATE})
  endif()

  set_property(GLOBAL PROPERTY EMBEDSHARD_ROOM_${room} ${arg_NAME})
  list(JOIN arg_USES " " uses)
  file(APPEND ${EMBEDSHARD_ROOMS_FILE} "${room}: ${uses}\n")
endfunction()

# Gives the calling folder's room the macro EMBEDSHARD_VERSION.
function(embedshard_define_version)
  add_compile_definitions(EMBEDSHARD_VERSION="${PROJECT_VERSION}")
endfunction()
