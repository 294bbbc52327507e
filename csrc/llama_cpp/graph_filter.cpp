// llama.cpp asks its callback about every node of every graph, a thousand a token. This answers for the nodes that
// cannot be attention, so that Python hears of a few, and of none while nothing is being captured.
#include <stdint.h>
#include <string.h>

#define HFA_EXPORT extern "C" __attribute__((visibility("default")))

// Raise this, and its twin in graph_filter.py, whenever GraphFilter changes.
HFA_EXPORT int hfa_filter_version() { return 2; }

// hf_attn_scores/llama_cpp/graph_filter.py fills this in, once the layout of ggml's tensors has been checked.
struct GraphFilter {
  void (*visit)(const void* node);
  int64_t sizes_offset, op_offset, sources_offset, name_offset;
  int64_t softmax, flash_attention, set_rows, mul_mat, permute;
  int64_t is_active;
  int64_t unanswered;  // `visit` takes 1 off, unless an exception such as Ctrl-C cut it short

  int32_t op(const char* tensor) const { return *reinterpret_cast<const int32_t*>(tensor + op_offset); }
  const char* name(const char* tensor) const { return tensor + name_offset; }
  const char* source(const char* tensor, int index) const {
    return reinterpret_cast<const char* const*>(tensor + sources_offset)[index];
  }
  bool have_same_sizes_and_strides(const char* a, const char* b) const {
    return memcmp(a + sizes_offset, b + sizes_offset, 8 * sizeof(int64_t)) == 0;
  }
};

namespace {

// ggml puts this before each object in a context's memory. `Header` in ggml.py is its twin, and is checked.
struct Header {
  size_t offset, size;  // of the object, from the start of that memory
  const Header* next;
  int32_t kind;  // 0 for a tensor
};

// Whether "<name>#<slot>", which may have been cut short at any point, begins with this name.
bool begins_with_name(const char* label, const char* name) {
  const size_t length = strcspn(label, "#");
  return strncmp(label, name, length) == 0 && (label[length] == '\0' || name[length] == '\0');
}

}  // namespace

// Returns the tensor that `tensor` is a copy of, `tensor` itself if it is no copy, or null if that cannot be told.
//
// Where a source lies on another device than its node, ggml's scheduler swaps it for a copy that has no operation and
// no sources, named "<device>#<name>#<slot>". In the same context it then makes one view of each original, in the
// order of the copies. Names are not unique, so the nth copy of a name and shape is paired with the nth such view.
HFA_EXPORT const char* hfa_find_original(const char* tensor, const GraphFilter* filter) {
  auto label_of = [&](const char* each) {
    const char* mark = filter->op(each) || filter->source(each, 0) ? nullptr : strchr(filter->name(each), '#');
    return mark ? mark + 1 : nullptr;
  };
  const char* label = label_of(tensor);
  if (!label) return tensor;
  const char* original = nullptr;
  int copies = 0, views = 0, rank = -1;
  auto* header = reinterpret_cast<const Header*>(tensor - (reinterpret_cast<const Header*>(tensor) - 1)->offset);
  for (; header; header = header->next) {
    const char* each = reinterpret_cast<const char*>(header + 1);
    if (header->kind != 0 || !filter->have_same_sizes_and_strides(each, tensor)) continue;
    if (const char* viewed = filter->source(each, 0)) {
      if (begins_with_name(label, filter->name(viewed)) && views++ == rank) original = viewed;
    } else if (const char* other = label_of(each); other && strcmp(other, label) == 0) {
      if (each == tensor) rank = copies;
      ++copies;
    }
  }
  return copies == views ? original : nullptr;
}

// Asked beforehand, returns whether to stop after this node. Afterwards, false would abort the graph with no error.
HFA_EXPORT bool hfa_filter_node(const char* node, bool is_asking, GraphFilter* filter) {
  auto visit = [&] { ++filter->unanswered, filter->visit(node); };
  if (!is_asking) return visit(), true;
  if (!filter->is_active) return false;
  const int32_t op = filter->op(node);
  if (op == filter->softmax && filter->source(node, 1)) {
    // A mask that is an input of the graph is there already, which saves a stop. Any other may be still to come.
    const char* mask = hfa_find_original(filter->source(node, 1), filter);
    if (!mask || filter->op(mask)) return true;
  }
  if (op == filter->softmax || op == filter->set_rows) visit();
  if (op != filter->mul_mat) return op == filter->flash_attention;
  const char* queries = hfa_find_original(filter->source(node, 1), filter);
  return !queries || filter->op(queries) == filter->permute;
}
