// Runs the kernels in a process of their own, so that a build for another processor can be tested under qemu.
// A call arrives as words: the entry point, the arguments, then each operand's place, buffer and offset, then the buffers.
#include <stdio.h>

#include <vector>

#include "../../csrc/kernels.cpp"

template <class T>
std::vector<T> receive() {
  int64_t count = 0;
  if (!fread(&count, sizeof count, 1, stdin)) exit(0);
  std::vector<T> values(count);
  if (fread(values.data(), sizeof(T), count, stdin) != size_t(count)) exit(1);
  return values;
}

template <class Args>
int call(int (*entry_point)(Job*, const Args*), const void* words) {
  Job job{nullptr, 1, INT64_MAX / 2, 0};
  return entry_point(&job, static_cast<const Args*>(words));
}

int main() {
  static_assert(kLanes == 4 && kTileVectors == 4, "this is not the NEON build");
  for (;;) {
    const auto header = receive<int64_t>();
    auto words = receive<int64_t>();
    const auto places = receive<int64_t>();
    std::vector<std::vector<char>> buffers;
    for (int64_t i = 0; i < header[1]; ++i) buffers.push_back(receive<char>());
    for (size_t i = 0; i < places.size(); i += 3)
      words[places[i]] = reinterpret_cast<int64_t>(buffers[places[i + 1]].data() + places[i + 2]);
    const void* args = words.data();
    const int status = header[0] == 0   ? call(hfa_forward, args)
                       : header[0] == 1 ? call(hfa_backward, args)
                       : header[0] == 2 ? call(hfa_block, args)
                       : header[0] == 3 ? call(hfa_top_k, args)
                       : header[0] == 4 ? call(hfa_spans, args)
                                        : call(hfa_columns, args);
    putchar(status);
    for (const auto& buffer : buffers) fwrite(buffer.data(), 1, buffer.size(), stdout);
    fflush(stdout);
  }
}
