foreach(room IN ITEMS include transport session routing update admin api in_process cli python)
  add_subdirectory(${room})
endforeach()
