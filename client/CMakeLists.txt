# include/, carriers/ and transport/ come before the server, whose copies call each other through them.
foreach(room IN ITEMS session routing update admin files api in_process cli python)
  add_subdirectory(${room})
endforeach()
