#include "../kernels.cpp"
