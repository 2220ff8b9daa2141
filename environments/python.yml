# The Python client, and what its tests and the demo need. Installed into .env/python.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - numpy=2
  - pip
  - pip:
      - -e ../client/python
      - gguf==0.19.*
      - pytest==9.2.*
      - safetensors==0.8.*
