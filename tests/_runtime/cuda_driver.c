/* A libcuda.so for IREE's runtime, which enforces the rules that a card's driver does.
 *
 * Device memory is the host's. A launch runs the code that `define_kernel` last gave for its name,
 * one thread after another, or nothing if there is none.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT = 201, MISALIGNED_ADDRESS = 716 };
enum { SHARED_BYTES = 101376, MOST_BYTES = 1 << 28, MOST_KERNELS = 1024 };

typedef void Code(void **arguments);
typedef struct { char *name; Code *code; int pointers; } Kernel;

static Kernel kernels[MOST_KERNELS];
static int defined, registers[4]; /* the x of tid, ctaid, ntid and nctaid */
static _Thread_local void *context;

void define_kernel(const char *name, Code *code, int pointers) {
  kernels[defined++] = (Kernel){strdup(name), code, pointers};
}

void read_register(int number, int *value) { *value = registers[number]; }

static int launch(const char *name, int x, int y, int z, int threads, int rows, int layers,
                  int shared, void *stream, void **arguments) {
  if (!x || !y || !z || shared > SHARED_BYTES) return INVALID_VALUE;
  Kernel *kernel = kernels + defined;
  do if (kernel-- == kernels) return OK;
  while (strcmp(kernel->name, name));
  for (int i = 0; i < kernel->pointers; i++)
    if (*(uint64_t *)arguments[i] % 16) return MISALIGNED_ADDRESS;
  if (!kernel->code) return OK;
  if (y * z * rows * layers != 1) abort();
  registers[2] = threads, registers[3] = x;
  for (registers[1] = 0; registers[1] < x; registers[1]++)
    for (registers[0] = 0; registers[0] < threads; registers[0]++) kernel->code(arguments);
  return OK;
}

static int allocate_in_pool(void **memory, size_t size) {
  if (!size) return INVALID_VALUE;
  if (size > MOST_BYTES || posix_memalign(memory, 256, size)) return OUT_OF_MEMORY;
  memset(*memory, 0xff, size);
  return OK;
}

static int allocate(void **memory, size_t size) {
  return context ? allocate_in_pool(memory, size) : INVALID_CONTEXT;
}

static int fill(char *memory, uint32_t pattern, size_t count, size_t width) {
  for (size_t i = 0; i < count; i++) memcpy(memory + i * width, &pattern, width);
  return OK;
}

static int fill8(char *memory, uint8_t x, size_t count) { return fill(memory, x, count, 1); }
static int fill16(char *memory, uint16_t x, size_t count) { return fill(memory, x, count, 2); }
static int fill32(char *memory, uint32_t x, size_t count) { return fill(memory, x, count, 4); }
static int copy(void *to, void *from, size_t size) { return memmove(to, from, size), OK; }
static int release(void *memory) { return free(memory), OK; }
static int same_pointer(void **device, void *host) { return *device = host, OK; }
static int nothing(void) { return OK; }
static int one(int *count) { return *count = 1, OK; }
static int first(int *device) { return *device = 0, OK; }
static int version(int *number) { return *number = 13000, OK; }
static int named(char *text) { return strcpy(text, "a mock of sm_89"), OK; }
static int new_handle(void **handle) { return *handle = malloc(1), OK; }
static int primary(void **handle) { return *handle = kernels, OK; }
static int set_context(void *handle) { return context = handle, OK; }
static int get_context(void **handle) { return *handle = context, OK; }
static int load(void **module) { return context ? new_handle(module) : INVALID_CONTEXT; }
static int function(char **handle, void *module, char *name) { return *handle = strdup(name), OK; }
static int allow(void *handle, int key, int bytes) { return bytes > SHARED_BYTES; }
static int on_host(void *stream, void (*call)(void *), void *data) { return call(data), OK; }

static int describe(int status, const char **text) {
  *text = status == OUT_OF_MEMORY     ? "CUDA_ERROR_OUT_OF_MEMORY"
          : status == INVALID_CONTEXT ? "CUDA_ERROR_INVALID_CONTEXT"
          : status == INVALID_VALUE   ? "CUDA_ERROR_INVALID_VALUE"
                                      : "CUDA_ERROR_MISALIGNED_ADDRESS";
  return OK;
}

static int attribute(int *value, int key) {
  enum { LAST_BLOCK_SIZE = 4, INTEGRATED = 18, MOST_SHARED = 97 };
  *value = key == MOST_SHARED ? SHARED_BYTES : key <= LAST_BLOCK_SIZE ? 1024 : key != INTEGRATED;
  return OK;
}

int cuGetProcAddress(const char *name, void **found) {
  static const struct { const char *prefix; void *code; } entries[] = {
      {"cuCtxGetCurrent", get_context},   {"cuCtxSetCurrent", set_context},
      {"cuDeviceGetAttribute", attribute}, {"cuDeviceGetCount", one},
      {"cuDeviceGetName", named},         {"cuDeviceGetUuid", named},
      {"cuDeviceGet", first},             {"cuDevicePrimaryCtxRetain", primary},
      {"cuDriverGetVersion", version},    {"cuFuncSetAttribute", allow},
      {"cuGetError", describe},           {"cuLaunchHostFunc", on_host},
      {"cuLaunchKernel", launch},         {"cuMemAllocFromPool", allocate_in_pool},
      {"cuMemAlloc", allocate},           {"cuMemFree", release},
      {"cuMemHostAlloc", allocate},       {"cuMemHostGetDevicePointer", same_pointer},
      {"cuMemcpy", copy},                 {"cuMemsetD8", fill8},
      {"cuMemsetD16", fill16},            {"cuMemsetD32", fill32},
      {"cuGetProcAddress", cuGetProcAddress},
      {"cuModuleGetFunction", function},  {"cuModuleLoad", load},
  };
  *found = strstr(name, "Create") ? (void *)new_handle : (void *)nothing;
  for (size_t i = 0; i < sizeof entries / sizeof *entries; i++)
    if (!strncmp(name, entries[i].prefix, strlen(entries[i].prefix)))
      return *found = entries[i].code, OK;
  return OK;
}
