# The benchmark's peers on a machine with an NVIDIA GPU. Installed into .env/gpu.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - -e ../client/python
      - torch==2.11.*
      - gemlite==0.6.*
      - diffusers==0.44.*
      - transformers==5.27.*
      - matplotlib==3.11.*
