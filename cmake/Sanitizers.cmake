# Applies EMBEDSHARD_SANITIZE to the whole project. scripts/sanitize uses it.
if(EMBEDSHARD_SANITIZE STREQUAL "address")
  # With libFuzzer's coverage, so that one build serves both the tests and the fuzzer.
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all
    $<$<BOOL:$<TARGET_PROPERTY:EMBEDSHARD_FUZZED>>:-fsanitize=fuzzer-no-link>)
elseif(EMBEDSHARD_SANITIZE STREQUAL "thread")
  set(sanitizers -fsanitize=thread)
elseif(EMBEDSHARD_SANITIZE)
  message(FATAL_ERROR "EMBEDSHARD_SANITIZE is '${EMBEDSHARD_SANITIZE}'; want address or thread.")
endif()

if(EMBEDSHARD_SANITIZE)
  add_compile_options(${sanitizers} -O1 -gline-tables-only -fno-omit-frame-pointer)
  add_link_options(${sanitizers})
endif()
