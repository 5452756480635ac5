"""Models in the idioms of other exporters than PyTorch's. They are written by hand, after what those exporters make."""

import re

import numpy as np
import onnx

# W(…) is a random weight, [1,2] a vector of int64, @2 one int64, and #0.5 a float.
_LITERAL = re.compile(r"(?<![\w=\]>])(\[[-\d,]*\]|W\([\d,]*\)|[#@][-\w.]+|F\([\d,.]*\))")

IDIOMS = {
    "keras_cnn": (15, "float[1,32,32,3] x", "float[1,10] y", """
        a=Transpose<perm=[0,3,1,2]>(x) b=Conv<pads=[0,0,1,1],strides=[2,2]>(a,W(16,3,3,3),W(16)) c=Clip(b,#0,#6)
        d=Conv<auto_pad="SAME_UPPER",group=16>(c,W(16,1,3,3)) e=Mul(d,W(1,16,1,1)) f=Add(e,W(1,16,1,1)) g=Relu(f)
        h=AveragePool<kernel_shape=[3,3],pads=[1,1,1,1]>(g) i=MaxPool<kernel_shape=[3,3],strides=[2,2],pads=[0,0,1,1]>(h)
        j=Transpose<perm=[0,2,3,1]>(i) k=Reshape(j,[-1,1024]) l=MatMul(k,W(1024,10)) m=Add(l,W(10)) y=Softmax(m)"""),
    "paddle_head": (11, "float[1,16,24,24] x", "float[1,24,72] y", """
        a=Conv<pads=[1,1,1,1]>(x,W(24,16,3,3)) b=HardSigmoid<alpha=0.1666667,beta=0.5>(a) c=Mul(a,b) d=GlobalAveragePool(c)
        e=Conv(d,W(24,24,1,1)) f=HardSigmoid(e) g=Mul(c,f) h,i=Split<axis=1,split=[12,12]>(g) j=Sub(h,i)
        k=Resize<mode="nearest",coordinate_transformation_mode="asymmetric",nearest_mode="floor">(j,F(),F(1,1,2,2))
        l=AveragePool<kernel_shape=[8,2],strides=[8,2]>(k) m=Flatten<axis=3>(l) n=Unsqueeze<axes=[0]>(m)
        o=Transpose<perm=[0,2,1]>(n) y=Softmax<axis=2>(o)"""),
    "tflite_detector": (13, "float[1,32,32,3] x", "float[1,320,4] y", """
        a=Transpose<perm=[0,3,1,2]>(x) b=Conv<pads=[1,1,2,2],strides=[2,2]>(a,W(12,3,5,5),W(12)) c=PRelu(b,W(12,1,1))
        d=MaxPool<kernel_shape=[2,2],strides=[2,2]>(c) e=Pad(d,[0,0,0,0,0,4,0,0]) f=Conv<strides=[2,2]>(c,W(16,12,2,2),W(16))
        g=Add(e,f) h=Conv(g,W(4,16,1,1),W(4)) i=Transpose<perm=[0,2,3,1]>(h) j=Reshape(i,[1,-1,4])
        k=Conv(c,W(4,12,1,1),W(4)) l=Transpose<perm=[0,2,3,1]>(k) m=Reshape(l,[1,-1,4]) n=Concat<axis=1>(m,j) y=Sigmoid(n)"""),
    "keras_encoder": (13, "float[1,16,32] x", "float[1,8] y", """
        a=ReduceMean<axes=[2]>(x) b=Sub(x,a) c=Mul(b,b) d=ReduceMean<axes=[2]>(c) e=Add(d,#0.001) f=Sqrt(e) g=Reciprocal(f)
        h=Mul(b,g) q=Einsum<equation="abc,cde->abde">(h,W(32,4,8)) k=Einsum<equation="abc,cde->abde">(h,W(32,4,8))
        s=Einsum<equation="aecd,abcd->acbe">(k,q) p=Softmax(s) o=Einsum<equation="acbe,aecd->abcd">(p,k)
        r=Reshape(o,[1,16,32]) t=ReduceMax<axes=[1],keepdims=0>(r) u=Mul(t,t) v=ReduceSum(u,[1]) w=Max(v,#1e-12)
        z=Sqrt(w) n=Div(t,z) y=Gemm(n,W(32,8),W(8))"""),
    "caffe_net": (9, "float[1,3,35,35] x", "float[1,10] y", """
        a=Conv<strides=[2,2]>(x,W(16,3,5,5),W(16)) b=Relu(a) c=LRN<size=5>(b) d=MaxPool<kernel_shape=[3,3],strides=[2,2]>(c)
        e=Conv<group=2,pads=[1,1,1,1]>(d,W(16,8,3,3),W(16)) f=Sum(e,d) g=LeakyRelu<alpha=0.1>(f) h=GlobalMaxPool(g)
        i=Flatten(h) j=Gemm<transB=1>(i,W(10,16),W(10)) y=Softmax(j)"""),
    "jax_mlp": (18, "float[4,24] x", "float[4,6] y", """
        a=Gemm(x,W(24,48)) b=Expand(W(1,48),[4,48]) c=Add(a,b) d=Max(c,#0) e=ReduceL2(d,[1]) f=Div(d,e) g=Gemm(f,W(48,6))
        h=ReduceMax(g,[1]) i=Sub(g,h) j=Exp(i) k=ReduceSum(j,[1]) l=Log(k) y=Sub(i,l)"""),
    "detr_head": (17, "float[1,300,32] x", "float[1,100,6] y", """
        a=MatMul(x,W(32,20)) b=Sigmoid(a) c=Flatten(b) s,i=TopK<axis=-1,largest=1,sorted=1>(c,[100]) q=Div(i,[20]) l=Mod(i,[20])
        u=Unsqueeze(q,[2]) t=Tile(u,[1,1,4]) d=MatMul(x,W(32,4)) e=Exp(d) g=GatherElements<axis=1>(e,t) m=Cast<to=1>(l)
        n=Unsqueeze(m,[2]) o=Unsqueeze(s,[2]) y=Concat<axis=2>(g,o,n)"""),
    "flow_warp": (16, "float[1,8,24,24] x", "float[1,1,24,24] y", """
        a=Conv<pads=[1,1,1,1]>(x,W(2,8,3,3)) b=Sin(a) c=Transpose<perm=[0,2,3,1]>(b)
        d=GridSample<align_corners=1,padding_mode="border">(x,c) e=Cos(c)
        f=GridSample<align_corners=0,mode="bilinear",padding_mode="zeros">(d,e) g=Sub(f,x) h=Abs(g) i=Min(h,#2) j=Less(i,#0.5)
        k=Where(j,f,x) l=ArgMax<axis=1>(k) m=Equal(l,[3]) n=Cast<to=1>(m) o=CumSum(n,@2) p=ReduceMin<axes=[1]>(k) y=Add(o,p)"""),
    "cached_attention": (17, "float[1,4,8,16] x", "float[1,4,8,16] y", """
        a=Transpose<perm=[0,1,3,2]>(x) s=MatMul(x,a) t=Trilu<upper=0>(s) m=Equal(t,#0) w=Where(m,#-1e4,t) p=Softmax<axis=-1>(w)
        v=MatMul(p,x) n=Transpose<perm=[2,0,1,3]>(v) r=Slice(n,[6],[8],[0]) i=Reshape([1,0],[2,1]) u=ScatterND(n,i,r)
        y=Transpose<perm=[1,2,0,3]>(u)"""),
}  # fmt: skip


def idiom(name):
    opset, inputs, outputs, body = IDIOMS[name]
    weights, rng = [], np.random.default_rng(0)

    def named(match):
        text, numbers = match[1], [int(each) for each in re.findall(r"-?\d+", match[1])]
        if text[0] == "W":
            array = np.float32(rng.normal(0, 1.5 / np.sqrt(np.prod(numbers) / numbers[0] + 8), numbers))
        elif text[0] == "#":
            array = np.float32(text[1:])
        elif text[0] == "@":
            array = np.int64(numbers[0])
        else:
            array = np.array(numbers, np.int64 if text[0] == "[" else np.float32)
        weights.append(onnx.numpy_helper.from_array(np.asarray(array), f"const{len(weights)}"))
        return weights[-1].name

    header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
    model = onnx.parser.parse_model(
        f"{header} {name} ({inputs}) => ({outputs}) {{ {_LITERAL.sub(named, body)} }}"
    )
    model.graph.initializer.extend(weights)
    sizes = [each.dim_value for each in model.graph.input[0].type.tensor_type.shape.dim]
    return model, {"x": np.float32(rng.normal(size=sizes))}
