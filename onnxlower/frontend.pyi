from frontend import *
