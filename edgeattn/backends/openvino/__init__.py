"""OpenVINO, which runs ONNX files on x86 CPUs in a form that was compiled and checked on this machine."""
