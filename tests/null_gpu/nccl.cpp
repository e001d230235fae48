// NCCL. No data moves, and no rank waits for another.
#include <cstdio>
#include <cstdlib>

#include "library.h"

namespace {
struct UniqueId {
  char bytes[128];
};

template <class... Numbers>
int transfer(Communicator* communicator, Stream* stream, const std::string& kind, Numbers... numbers) {
  Work work{intern("ncclDevKernel_" + kind + "[" + listed(numbers...) + "]")};
  work.communicator = communicator;
  return submit(stream, work) ? EXECUTION_FAILED : 0;
}
}  // namespace

API ncclGetUniqueId(UniqueId* id) { return give(id, {}); }
API ncclCommInitRank(Communicator** out, int size, UniqueId, int rank) {
  return give(out, new Communicator{size, rank});
}
API ncclCommInitRankConfig(Communicator** out, int size, UniqueId id, int rank) {
  return ncclCommInitRank(out, size, id, rank);
}
API ncclCommSplit(Communicator* parent, int color, int key, Communicator** out) {
  return give(out, color < 0 ? nullptr : new Communicator{parent->size, key});
}
API ncclCommCount(Communicator* it, int* size) { return give(size, it->size); }
API ncclCommUserRank(Communicator* it, int* rank) { return give(rank, it->rank); }
API ncclCommGetAsyncError(Data, int* error) { return give(error, 0); }
API ncclAllReduce(Data, Data, size_t n, int type, int op, Communicator* c, Stream* s) {
  return transfer(c, s, "AllReduce", n, type, op);
}
API ncclReduceScatter(Data, Data, size_t n, int type, int op, Communicator* c, Stream* s) {
  return transfer(c, s, "ReduceScatter", n, type, op);
}
API ncclReduce(Data, Data, size_t n, int type, int op, int root, Communicator* c, Stream* s) {
  return transfer(c, s, "Reduce", n, type, op, root);
}
API ncclAllGather(Data, Data, size_t n, int type, Communicator* c, Stream* s) {
  return transfer(c, s, "AllGather", n, type);
}
API ncclAlltoAll(Data, Data, size_t n, int type, Communicator* c, Stream* s) {
  return transfer(c, s, "SendRecv", n, type);
}
API ncclBroadcast(Data, Data, size_t n, int type, int root, Communicator* c, Stream* s) {
  return transfer(c, s, "Broadcast", n, type, root);
}
API ncclGather(Data, Data, size_t n, int type, int root, Communicator* c, Stream* s) {
  return transfer(c, s, "Gather", n, type, root);
}
API ncclBcast(Data, size_t n, int type, int root, Communicator* c, Stream* s) {
  return transfer(c, s, "Broadcast", n, type, root);
}
API ncclSend(Data, size_t n, int type, int peer, Communicator* c, Stream* s) {
  return transfer(c, s, "Send", n, type, peer);
}
API ncclRecv(Data, size_t n, int type, int peer, Communicator* c, Stream* s) {
  return transfer(c, s, "Recv", n, type, peer);
}

// NCCL waits here until every graph that holds one of its calls is gone. A test had better fail than hang.
API ncclCommDestroy(Communicator* communicator) {
  if (!communicator->graphs) return 0;
  fputs("null GPU: NCCL would hang, as a communicator is destroyed before a CUDA graph that uses it\n",
        stderr);
  abort();
}
API ncclCommAbort(Communicator* communicator) { return ncclCommDestroy(communicator); }

DOES_NOTHING(ncclGroupStart);
DOES_NOTHING(ncclGroupEnd);
DOES_NOTHING(ncclCommFinalize);
DOES_NOTHING(ncclCommRegister);
DOES_NOTHING(ncclCommDeregister);
DOES_NOTHING(ncclRedOpCreatePreMulSum);
DOES_NOTHING(ncclRedOpDestroy);
