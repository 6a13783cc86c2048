// A kernel that needs torch's headers, CUB's and cuBLAS, as real extensions do.
#include <c10/cuda/CUDAStream.h>
#include <cub/warp/warp_reduce.cuh>
#include <cublas_v2.h>
#include <cuda_fp16.h>
#include <cusparse.h>

__global__ void sum(const __half* values, float* total) {
    __shared__ cub::WarpReduce<float>::TempStorage storage;
    float found = cub::WarpReduce<float>(storage).Sum(__half2float(values[threadIdx.x]));
    if (threadIdx.x == 0) *total = found;
}

extern "C" int launch(const __half* values, float* total) {
    sum<<<1, 32, 0, c10::cuda::getCurrentCUDAStream()>>>(values, total);
    int version;
    return cublasGetProperty(MAJOR_VERSION, &version);
}
