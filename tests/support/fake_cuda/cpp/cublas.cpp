// Stands in for cuBLAS, whose products do nothing, and for cuDNN's handle.
#include "device.h"

constexpr size_t HEURISTIC_RESULT_BYTES = 96;

extern "C" {

GIVE_A_HANDLE(cublasCreate_v2)
GIVE_A_HANDLE(cublasLtMatmulDescCreate)
GIVE_A_HANDLE(cublasLtMatmulPreferenceCreate)
GIVE_A_HANDLE(cublasLtMatrixLayoutCreate)
GIVE_A_HANDLE(cudnnCreate)
DO_NOTHING(cublasDdot_v2)
DO_NOTHING(cublasDestroy_v2)
DO_NOTHING(cublasDgemmStridedBatched)
DO_NOTHING(cublasDgemm_v2)
DO_NOTHING(cublasDgemv_v2)
DO_NOTHING(cublasDotEx)
DO_NOTHING(cublasGemmEx)
DO_NOTHING(cublasGemmStridedBatchedEx)
DO_NOTHING(cublasLtMatmul)
DO_NOTHING(cublasLtMatmulDescDestroy)
DO_NOTHING(cublasLtMatmulDescSetAttribute)
DO_NOTHING(cublasLtMatmulPreferenceDestroy)
DO_NOTHING(cublasLtMatmulPreferenceSetAttribute)
DO_NOTHING(cublasLtMatrixLayoutDestroy)
DO_NOTHING(cublasLtMatrixLayoutSetAttribute)
DO_NOTHING(cublasSdot_v2)
DO_NOTHING(cublasSetMathMode)
DO_NOTHING(cublasSetPointerMode_v2)
DO_NOTHING(cublasSetSmCountTarget)
DO_NOTHING(cublasSetStream_v2)
DO_NOTHING(cublasSetWorkspace_v2)
DO_NOTHING(cublasSgemmEx)
DO_NOTHING(cublasSgemmStridedBatched)
DO_NOTHING(cublasSgemm_v2)
DO_NOTHING(cublasSgemv_v2)
DO_NOTHING(cudnnSetStream)

int cublasGetMathMode(void *, int *mode) {
  *mode = 0;
  return 0;
}

int cublasGetPointerMode_v2(void *, int *mode) {
  *mode = 0;
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *, void *, int, char *result,
                                   int *count) {
  memset(result, 0, HEURISTIC_RESULT_BYTES);
  *count = 1;
  return 0;
}
}
