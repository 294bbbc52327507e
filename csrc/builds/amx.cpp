#define HFA_AMX
#include "../kernels.cpp"
