from . import data as data
from . import evaluation as evaluation
from . import inference as inference
from . import layers as layers
from . import models as models
from . import serving as serving
from . import tasks as tasks
from . import training as training
from . import tuning as tuning
from . import zoo as zoo
from .errors import InputError as InputError
from .evaluation import evaluate as evaluate
from .inference import fit_novelty as fit_novelty
from .inference import predict as predict
from .training import adapt_to as adapt_to
from .training import train as train

__version__: str
