from tests.files import noise, publish, save, save_raster  # noqa: F401
