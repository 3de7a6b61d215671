// What the simulator's Python side calls.
#include "device.h"

extern "C" {

void fake_set_dry_run(int is_on) { is_dry_run = is_on; }
void fake_on_wait(void (*callback)(const char *)) { device().on_wait = callback; }
void fake_log_nccl_to(const char *path) { device().nccl_log = fopen(path, "w"); }
void fake_next_communicator(int size, int rank, const char *name) { device().next_communicator = {size, rank, name}; }
long fake_launches() { return device().launches; }

void fake_tick(void *stream) {
  LOCK;
  tick(stream_id(stream));
}

void fake_touch(long stream, void *pointer, size_t bytes, int writes, const char *what) {
  LOCK;
  touch(stream, pointer, bytes, writes, what);
}

int fake_is_capturing(long stream) {
  LOCK;
  return is_capturing(stream);
}

// Adds `replay(number)` to the graph that is being captured.
void fake_record(bool (*replay)(long), long number) {
  LOCK;
  device().capture->graph.operations.push_back([=] { return replay(number); });
}

// One line for each race since the last call.
const char *fake_take_races() {
  LOCK;
  static std::string taken;
  taken = device().races;
  device().races.clear();
  return taken.c_str();
}
}
