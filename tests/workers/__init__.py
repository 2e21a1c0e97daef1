from hvdtrain.system.resources import quick_imports

with quick_imports():  # saves seconds in each of many launches
    import torch._dynamo  # noqa: F401
