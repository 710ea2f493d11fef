// Lets a command finish or undo its work before a signal ends it.
#pragma once

namespace embedshard::cli {

// From now on SIGINT, SIGTERM, SIGPIPE and, except under nohup, SIGHUP only make Signalled true.
// Another SIGINT or SIGTERM, a moment later, ends the process at once.
void CatchSignals();
bool Signalled();

// If a signal has been caught, ends the process by it, which is how a shell learns to stop too.
void EndIfSignalled();

}  // namespace embedshard::cli
