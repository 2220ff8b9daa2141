# What parity, bench and lint add to .env/python. PyPI's torch would bring gigabytes of CUDA.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu=2.13
  - pip
  - pip:
      - diffusers==0.44.*
      - transformers==5.27.*
      - matplotlib==3.11.*
      - mypy==2.5.*
      - types-grpcio==1.86.*
      - types-protobuf==7.37.*
