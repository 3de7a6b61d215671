// Stands in for NCCL. Every peer is an echo of this rank, and each call goes into a log.
#include "device.h"

constexpr int INVALID_ARGUMENT = 4;
constexpr size_t UNIQUE_ID_BYTES = 128;

static size_t size_of(int type) {
  static const int sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // by ncclDataType_t
  return sizes[type];
}

struct Call {
  const char *name;
  size_t count;
  int type;
  int detail;  // the reduction, the root or the peer
  Communicator *communicator;
  void *stream;
};

static void write_to_log(const Call &call) {
  FILE *log = device().nccl_log;
  if (!log) return;
  fprintf(log, "%s %s %zu %d %d\n", call.communicator->name.c_str(), call.name, call.count, call.type, call.detail);
  fflush(log);
}

// Fills the output with copies of the input, from the element `first` on.
static int echo(const Call &call, const void *input, size_t inputs, void *output, size_t outputs, size_t first = 0) {
  LOCK;
  write_to_log(call);
  size_t read = inputs * size_of(call.type);
  size_t written = outputs * size_of(call.type);
  if ((read && !block_of(input)) || (written && !block_of(output))) return INVALID_ARGUMENT;
  long stream = stream_id(call.stream);
  tick(stream);
  touch(stream, input, read, false, call.name);
  touch(stream, output, written, true, call.name);
  if (!has_values()) return 0;
  char *source = (char *)input + first * size_of(call.type);
  run_or_record(stream, [=] {
    if (!read) memset(output, 0, written);
    size_t piece = std::min(read, written);
    for (size_t at = 0; piece && at < written; at += piece) memmove((char *)output + at, source, piece);
  });
  return 0;
}

extern "C" {

DO_NOTHING(ncclCommAbort)
DO_NOTHING(ncclCommDeregister)
DO_NOTHING(ncclCommDestroy)
DO_NOTHING(ncclCommFinalize)
DO_NOTHING(ncclCommRegister)
DO_NOTHING(ncclGroupStart)

int ncclGetUniqueId(char *id) {
  memset(id, 0, UNIQUE_ID_BYTES);
  return 0;
}

int ncclCommInitRank(Communicator **made) {
  *made = new Communicator(device().next_communicator);
  return 0;
}

int ncclCommInitRankConfig(Communicator **made) { return ncclCommInitRank(made); }
int ncclCommInitRankScalable(Communicator **made) { return ncclCommInitRank(made); }
int ncclCommGetAsyncError(Communicator *, int *error) {
  *error = 0;
  return 0;
}

int ncclCommCount(Communicator *group, int *size) {
  *size = group->size;
  return 0;
}

int ncclCommUserRank(Communicator *group, int *rank) {
  *rank = group->rank;
  return 0;
}

int ncclCommSplit(Communicator *parent, int colour, int, Communicator **made) {
  write_to_log({"split", 0, 0, 0, parent});
  *made = colour < 0 ? nullptr : new Communicator(device().next_communicator);
  return 0;
}

int ncclGroupEnd() {
  LOCK;
  if (!device().nccl_log) return 0;
  fprintf(device().nccl_log, "end\n");
  return fflush(device().nccl_log);
}

int ncclAllGather(void *input, void *output, size_t count, int type, Communicator *group, void *stream) {
  return echo({"all_gather", count, type, 0, group, stream}, input, count, output, count * group->size);
}

int ncclReduceScatter(void *input, void *output, size_t count, int type, int op, Communicator *group, void *stream) {
  Call call{"reduce_scatter", count, type, op, group, stream};
  return echo(call, input, count * group->size, output, count, count * group->rank);
}

int ncclAllReduce(void *input, void *output, size_t count, int type, int op, Communicator *group, void *stream) {
  return echo({"all_reduce", count, type, op, group, stream}, input, count, output, count);
}

int ncclBroadcast(void *input, void *output, size_t count, int type, int root, Communicator *group, void *stream) {
  return echo({"broadcast", count, type, root, group, stream}, input, count, output, count);
}

int ncclBcast(void *buffer, size_t count, int type, int root, Communicator *group, void *stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, group, stream);
}

int ncclAlltoAll(void *input, void *output, size_t count, int type, Communicator *group, void *stream) {
  return echo({"all_to_all", count, type, 0, group, stream}, input, count * group->size, output, count * group->size);
}

int ncclSend(void *input, size_t count, int type, int peer, Communicator *group, void *stream) {
  return echo({"send", count, type, peer, group, stream}, input, count, nullptr, 0);
}

int ncclRecv(void *output, size_t count, int type, int peer, Communicator *group, void *stream) {
  return echo({"recv", count, type, peer, group, stream}, nullptr, 0, output, count);
}
}
