// What a GPU's compiler knows and the CPU's does not. It includes nothing, which keeps compiling quick.
struct Place { unsigned group, item; void (*barrier)(); int (*shuffle)(int, unsigned); };
static Place *place;

#ifdef CUDA
struct Index { unsigned x; };
#define blockIdx (Index{place->group})
#define threadIdx (Index{place->item})
#define __syncthreads() place->barrier()
#define __shfl_xor_sync(mask, value, distance) place->shuffle(value, place->item ^ (distance))
#define __cvta_generic_to_global (unsigned long long)
#define __cvta_global_to_generic
#define __device__
#define __global__
#define __launch_bounds__(items, groups)
#define __shared__ static
#define __umulhi(a, b) (unsigned)((unsigned long long)(a) * (b) >> 32)
#define atomicCAS __sync_val_compare_and_swap
#define fmaf __builtin_fmaf
#define fma __builtin_fma
#define sqrtf __builtin_sqrtf
#define sqrt __builtin_sqrt
#define fabsf __builtin_fabsf
#define fabs __builtin_fabs
#else
#define __builtin_amdgcn_workgroup_id_x() place->group
#define __builtin_amdgcn_workitem_id_x() place->item
#define __builtin_amdgcn_s_barrier() place->barrier()
#define __builtin_amdgcn_ds_bpermute(address, value) place->shuffle(value, (address) >> 2)
#define __builtin_amdgcn_fence(order, scope)
#define __attribute__(list) ATTRIBUTE list
#define ATTRIBUTE(first, ...) ATTRIBUTE_##first
#define ATTRIBUTE_global
#define ATTRIBUTE_shared static
#endif

// A misaligned vector ends the process, as on a GPU it would end the context.
template <class Vector> Vector *aligned(const void *address) {
  if ((unsigned long long)address % sizeof(Vector)) __builtin_trap();
  return (Vector *)address;
}

// Gives a parameter whatever type the kernel wants, from its address.
struct Parameter {
  void *address;
  template <class T> operator T() const { return *(T *)address; }
};
