"""The data types: formats, tensors, devices, views of host and device arrays, and Hessians. They import no backend."""
