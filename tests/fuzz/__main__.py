"""python -m tests.fuzz --seeds 0:1000 --clients cpu,wgpu --jobs 4"""

from tests.fuzz.runner import main

main()
