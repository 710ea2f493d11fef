foreach(room IN ITEMS include transport session routing update admin api cli python)
  add_subdirectory(${room})
endforeach()
