# Most of a source's compile time goes on JSON and the standard headers. A unity build pays that
# once for a group of sources, whose private names must therefore differ.
option(AEGIS_UNITY "Compile sources in groups: faster from scratch, slower after an edit" OFF)

# aegis_unity_group(TARGET NAME REGEX): the sources whose paths match become one translation unit.
# A later group takes sources from an earlier one, and those in no group are compiled alone.
function(aegis_unity_group target name regex)
  if(NOT AEGIS_UNITY)
    return()
  endif()
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
    if(path MATCHES "${regex}")
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${name})
    endif()
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # GCC takes an included source for a header.
  target_compile_options(${target} PRIVATE
                         $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endfunction()
